"""A pool in a process of its own, for all the processes that make a queue of one name.

    client's process                         pool's process
    Client ── Connection ── Unix socket ──── Peer ── SharedPool ── workers

The client and the pool are the same as in any queue. Only the mailbox between them is longer.

    folders     where pools are found, who may use them, and what keeps one alive
    messages    what the two ends say besides requests and notices, and the bytes of it all
    connection  the client's end, which connects again after a fork or the pool's death
    joining     finding the right pool, or starting it
    history     what a client must tell a pool that it joins
    server      the pool's process: its sockets, its start and its end
    shared      what differs when clients come and go: resources and objects that they hold together
    state       the set-ups on disk, for the pool that follows one that was killed
"""
