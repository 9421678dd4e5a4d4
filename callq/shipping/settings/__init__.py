"""The state of the process and the settings of libraries, which follow the caller.

In the caller:

    process               the folder, the environment and so on, as a queue is made
    rows, libraries       the table of libraries' settings; `declared` has the rows a program adds
    options               reads that table
    surroundings          the message that a call carries

In a worker, `worker_surroundings` and `worker_options` apply that message.
"""
