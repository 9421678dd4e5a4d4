"""A backend imports this first, so that Windows gets a reason and not a missing `fcntl`."""

from callq.plugins import require_posix

require_posix("this backend")
