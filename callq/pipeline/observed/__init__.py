"""What a task read from the world outside its code, and whether that has changed since.

In the worker, `watch` gathers accesses while the target's function runs, from up to three sources:

    hooks            what Python shows: files, listings, variables, sockets, commands, classes
    tracer           every path that the process and its commands use, from the kernel (Linux)
    native_readers   without a tracer, the paths that the code is seen to give to native readers

To these it adds what was read before the task, by the `imports` of its modules and by `survivors`,
the processes that earlier tasks left behind.

`summary` reduces them to an `Observation`. The caller turns that into `inputs.Inputs`, which is
stored with the result and checked by every later build.
"""
