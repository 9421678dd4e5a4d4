"""The variables that never count, and those that reach a target unseen, through compiled code."""

import os
from collections.abc import Collection, Set
from pathlib import Path

from callq.pipeline.code import sources
from callq.pipeline.code.digest import checksum
from callq.pipeline.code.fingerprint import Fingerprint

_INCIDENTAL = (
    # Who and where the process is. What the `PATH` finds counts by itself.
    """
    _ HOME HOSTNAME LNAME LOGNAME MAIL OLDPWD PATH PWD SHELL SHLVL USER USERNAME USERPROFILE
    TEMP TMP TMPDIR XDG_CACHE_HOME XDG_CONFIG_HOME XDG_DATA_HOME XDG_RUNTIME_DIR XDG_STATE_HOME
    """
    # The terminal, and the session that a login, an editor or a service manager has made.
    """
    CI CLICOLOR CLICOLOR_FORCE COLORTERM COLUMNS DISPLAY FORCE_COLOR LINES LS_COLORS NO_COLOR TERM
    TERM_PROGRAM TERM_PROGRAM_VERSION TERM_SESSION_ID TTY_COMPATIBLE TTY_INTERACTIVE WAYLAND_DISPLAY
    DBUS_SESSION_BUS_ADDRESS GNOME_TERMINAL_SCREEN GNOME_TERMINAL_SERVICE GPG_TTY INVOCATION_ID
    ITERM_SESSION_ID JOURNAL_STREAM SSH_AGENT_PID SSH_AUTH_SOCK SSH_CLIENT SSH_CONNECTION SSH_TTY
    STY SYSTEMD_EXEC_PID TMUX TMUX_PANE VSCODE_GIT_IPC_HANDLE VSCODE_IPC_HOOK_CLI WINDOWID
    WT_SESSION XDG_SESSION_CLASS XDG_SESSION_ID XDG_SESSION_TYPE
    """
    # How Python was started. Its version, its packages and the user's code count by themselves.
    """
    CONDA_DEFAULT_ENV CONDA_PREFIX CONDA_PROMPT_MODIFIER CONDA_SHLVL VIRTUAL_ENV VIRTUAL_ENV_PROMPT
    PYTHONDONTWRITEBYTECODE PYTHONHASHSEED PYTHONPATH PYTHONUNBUFFERED PYTHONWARNINGS
    CALLQ_WORKER JPY_PARENT_PID JPY_SESSION_NAME JUPYTER_COLUMNS JUPYTER_LINES MPLBACKEND
    PYTEST_CURRENT_TEST PYTEST_VERSION
    """
    # How many threads and processes a library uses.
    """
    BLIS_NUM_THREADS GOTO_NUM_THREADS JOBLIB_MULTIPROCESSING JOBLIB_START_METHOD LOKY_MAX_CPU_COUNT
    KMP_DUPLICATE_LIB_OK KMP_INIT_AT_FORK MKL_NUM_THREADS MKL_THREADING_LAYER NUMBA_NUM_THREADS
    NUMBA_THREADING_LAYER NUMEXPR_MAX_THREADS NUMEXPR_NUM_THREADS OMP_NUM_THREADS OMP_THREAD_LIMIT
    OPENBLAS_NUM_THREADS POLARS_MAX_THREADS RAYON_NUM_THREADS TOKENIZERS_PARALLELISM
    VECLIB_MAXIMUM_THREADS
    """
    # Where a library keeps its caches, and what it shows.
    """
    HF_DATASETS_CACHE HF_HUB_CACHE JAX_COMPILATION_CACHE_DIR JOBLIB_TEMP_FOLDER NUMBA_CACHE_DIR
    POLARS_TEMP_DIR TORCHINDUCTOR_CACHE_DIR TRANSFORMERS_CACHE TRITON_CACHE_DIR
    HF_HUB_DISABLE_PROGRESS_BARS HF_HUB_VERBOSITY LOGURU_LEVEL POLARS_ALLOW_EXTENSION
    POLARS_FMT_MAX_COLS POLARS_FMT_MAX_ROWS POLARS_FMT_STR_LEN POLARS_VERBOSE TF_CPP_MIN_LOG_LEVEL
    TORCH_CPP_LOG_LEVEL TORCH_LOGS TQDM_DISABLE TRANSFORMERS_VERBOSITY
    """
)
INCIDENTAL = frozenset(_INCIDENTAL.split())
"""These variables count only where the user's own code asks for one by its name."""

OF_THE_LOCALE = "LANG", "LC_ALL", "LC_COLLATE", "LC_CTYPE", "LC_MONETARY", "LC_NUMERIC", "LC_TIME"

# A variable named after a library and one of these counts only if a read of it is seen.
_ONLY_IF_SEEN = "CACHE_DIR", "LOG_LEVEL", "NUM_THREADS", "VERBOSE"
_SETTINGS_FILES = (
    *(".yaml", ".yml", ".toml", ".json", ".ini", ".cfg", ".conf", ".env"),
    *(".txt", ".csv", ".sql", ".parquet"),
)
_LARGEST_READ = 1 << 26


def variables_for(reach: Fingerprint, present: Set[str]) -> list[str]:
    """The variables among `present` that compiled code may read unseen."""
    names = {"TZ", *(OF_THE_LOCALE if "setlocale" in reach.names else ())}
    prefixes = tuple(f"{library.upper()}_" for library in reach.libraries)
    left_out = INCIDENTAL | {prefix + name for prefix in prefixes for name in _ONLY_IF_SEEN}
    return sorted(x for x in present - left_out if x in names or x.startswith(prefixes))


def named_by(strings: Collection[str], folder: str) -> list[str]:
    """A digest of each variable and file that `strings` name, alone or as parts of a path."""
    names = sorted(x for x in strings if x.isupper() and x not in INCIDENTAL)
    found = [checksum([name, os.environ[name]]) for name in names if name in os.environ]
    folders, short = {"", folder}, [x for x in strings if len(x) < 1000]
    for _ in range(2):
        folders |= set(filter(os.path.isdir, (os.path.join(x, y) for x in folders for y in short)))
    pieces = (piece for text in short for piece in text.replace('"', "'").split("'"))
    files = [piece for piece in pieces if piece.lower().endswith(_SETTINGS_FILES)]
    candidates = (os.path.join(each, file) for each in folders for file in files)
    paths = {Path(os.path.realpath(each)) for each in candidates if os.path.isfile(each)}
    return found + sorted(map(_digest, paths))


def _digest(path: Path) -> str:
    if (status := path.stat()).st_size > _LARGEST_READ:
        return checksum([status.st_size, status.st_mtime_ns])
    return checksum(sources.read_source(path))
