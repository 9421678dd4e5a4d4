"""Which environment variables are a program's settings, and which code reads them for it."""

import re

# These read the environment for their caller.
ENVIRONMENT_HELPERS = {"os", "collections", "_collections_abc", "string", "re"}
SETTINGS_LIBRARIES = {"decouple", "environs", "pydantic_settings"}

# Shells and process managers give each command, terminal or process its own.
OF_THE_SESSION = re.compile(
    r"_|(OLD)?PWD|SHLVL|COLUMNS|LINES|INVOCATION_ID|(GUNICORN|JOURNAL_STREAM|LISTEN_(FD|PID)|"
    r"MEMORY_PRESSURE|NOTIFY_SOCKET"
    r"|NODE_APP|PM2|pm_|SSH|SUPERVISOR|SYSTEMD|TERM|TMUX|WATCHDOG|XDG_SESSION)\w*"
)
