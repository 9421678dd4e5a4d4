"""What a template and its workers tell the process that started them. See `templates.py`."""

import struct

# On a template's socket, each as one packet. The last two are followed by a reason.
READY, UNFIT, REFUSED = b"+", b"?", b"!"
MOST_BYTES = 1 << 18  # more than the socket takes, so that no packet is cut short

# On the pipe of each fork: the worker writes its pid, and the template its exit code.
STATUS = struct.Struct("<ii")
STARTED, EXITED = range(2)
