"""The limits and defaults that all stores share. Redis's script gets them by the same names."""

FORMAT = 3
OLDEST_FORMAT = 1
DEFAULT_ATTEMPTS = 5
FIRST_BACKOFF = 0.5  # Seconds, after the second failure. It doubles with each further one.
LONGEST_BACKOFF = 300
ERRORS_KEPT = 20
RESULT_LIFETIME = 7 * 24 * 3600
RECEIPT_LIFETIME = 24 * 3600
SUBSCRIPTION_LEASE = 60
MAX_BACKLOG = 100_000
BATCH_ITEMS = 10_000
BATCH_BYTES = 8_000_000
NOTICES_KEPT = 1000
RECONNECT = 60
FOREVER = 10**9  # Seconds. It is finite so that it survives arithmetic, JSON and Lua.

# zaku's client sends no token and no heartbeat, so all its takes share this one and have no lease.
NO_TOKEN = "0"

LAPSED = "the lease lapsed: its consumer died or was out of reach"
UNSTALED = "a zaku client held it until unstale_tasks put it back"
