"""`callq server`: a store behind HTTP, for callq's clients and zaku's."""

from callq.jobs.server.app import serve
from callq.jobs.server.config import ServerSettings

__all__ = ["ServerSettings", "serve"]
