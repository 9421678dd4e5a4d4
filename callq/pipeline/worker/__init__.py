"""The worker's side of a build: run one branch on the very code that the caller examined."""
