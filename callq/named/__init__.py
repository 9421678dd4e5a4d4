"""A pool in a process of its own, for all the processes that make a queue of one name.

    client's process                         pool's process
    Client ── Connection ── Unix socket ──── Peer ── SharedPool ── workers

The client and the pool are the same as in any queue. Only the mailbox between them is longer.

    Both ends
    folders      where pools are found, who may use them, and what keeps one alive
    messages     what the ends say besides requests and notices, and the bytes of it all
    line         one end of the socket
    record       the file of the code and settings that a pool has used
    state        the file of its set-ups, for the process that follows one that was killed

    The client's
    connection   its mailbox, which connects again after a fork or the pool's death
    joining      finding the right pool, or founding one
    starting     starting its process
    history      what it must tell a pool that it joins
    outstanding  what the pool has yet to answer

    The pool's
    server       its process: the start, the end, and accepting clients
    peer         one client's socket
    shared       what differs when clients come and go
    holdings     the resources and shared objects that clients hold together
    readers      clients that have stopped reading their output
"""
