"""The caller's side of a build: decide what must run, submit it, and store what comes back."""
