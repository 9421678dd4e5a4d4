"""A script's functions, classes and globals, which travel by value and last in each worker.

The caller keeps a graph. A *node* is something that a call may depend on, and its *needs* are the
nodes that it depends on in turn. A *variable* is a node with a pickle and a version of its own, and
its *slot* is its name in the *table* in front of a call. An *origin* is a dict of globals.

In the caller:

    picklers      pickle a value, and note its needs
    variables     a variable's last pickle, and whether the value has changed since
    aliases       objects that two variables hold
    graph         the nodes for globals and functions, and `Script`, which owns all nodes
    class_nodes   the nodes for classes; `statements` is for those that only a library can build
    module_nodes  the nodes for what a worker imports itself, and for changes to that
    tables        walks the graph, and writes the table

In a worker:

    receiver      unpacks a call
    updates       applies a table
    ledgers       which names are the caller's, and which the worker has assigned (`assignments`)
    filled        what differs if the worker has imported the script, or is a fork
"""
