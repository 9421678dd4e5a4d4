"""The state of the process and the settings of libraries, which follow the caller."""
