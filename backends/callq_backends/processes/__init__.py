"""Owning worker processes on this machine: what the process backends are built from."""

# In a supervised worker's environment, as JSON: the project's folders, for the front of its path,
# and the modules that the supervisor itself was told to preload.
SUPERVISOR_VARIABLE = "CALLQ_SUPERVISOR"
