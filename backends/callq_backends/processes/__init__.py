"""Owning worker processes on this machine: what the process backends are built from."""
