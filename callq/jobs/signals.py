"""The signals that ask a long-running command to stop."""

import signal
import sys

# Nothing can send SIGTERM on Windows, so there Ctrl-Break means the same.
if sys.platform == "win32":
    STOP_SIGNALS = signal.SIGINT, signal.SIGBREAK
else:
    STOP_SIGNALS = signal.SIGINT, signal.SIGTERM
