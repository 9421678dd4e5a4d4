"""What crosses a thread or a process: typed messages and their framing. Nothing here pickles."""
