"""What has changed in the user's own modules since they were imported, carried to the workers.

A worker imports those modules itself, and much that an import computes should differ there. So only
changes travel, and only with the tasks that reach them. They are found by comparing values.

    outlines    a value's outline, and the parts of a live value
    comparing   the changes between two outlines
    watch       a quick test that outlined values are as they were
    bytecode    what a piece of code imports, stores to, and binds to literals
    baselines   a module's outlines as its import ended
    homes       which global had an object first, where several hold it
    history     the import hook, which takes the baselines and sees what each import changes
    reach       the places in those modules that some code can read
    marks       the places that a task's own code stores to, which stay the worker's
    plans       what goes with one call, in the caller
    merging     giving that to the modules of a worker
"""
