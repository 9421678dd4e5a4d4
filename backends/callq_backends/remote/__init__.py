"""Workers on other machines: a supervisor beside them, and a relay beside the queue."""
