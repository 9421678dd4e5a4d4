"""The progress bar of `Controller.map`."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager


@contextmanager
def progress_bar(total: int) -> Iterator[Callable[[bool], None]]:
    """Gives a function to call for each finished task, with whether it failed."""
    if not (_in_notebook() or (sys.stderr and sys.stderr.isatty())):
        yield lambda failed: None
        return
    errors = 0

    def advance(failed: bool) -> None:
        nonlocal errors
        errors += failed
        bar.set_postfix_str(f"errors={errors}", refresh=False)
        bar.update()

    from tqdm import tqdm

    # The text bar, which notebooks redraw in place too, with no widget library to install.
    class Bar(tqdm):  # type: ignore[misc]
        monitor_interval = 0  # or tqdm would leave a thread behind

    with Bar(total=total, unit="task", postfix="errors=0", miniters=1) as bar:
        yield advance


def _in_notebook() -> bool:
    ipython = sys.modules.get("IPython")
    return ipython is not None and hasattr(ipython.get_ipython(), "kernel")
