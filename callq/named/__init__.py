"""A pool in a process of its own, which several processes share.

    client's process                         pool's process
    Client ── Connection ── Unix socket ──── Peer ── SharedPool ── workers

The client and the pool are the same as in any queue. Only the mailbox between them is longer. Over
TCP, a tunnel of the remote workers' transport stands for the socket.

    Both ends
    messages     what the ends say besides requests and notices, and the bytes of it all
    line         one end of the socket
    sockets      listening at a path, and connecting to one

    The client's
    connection   its mailbox, which connects again after a fork or the pool's death
    history      what it must tell a pool that it joins
    outstanding  what the pool has yet to answer

    The pool's
    switchboard  its mailbox, which accepts clients
    peer         one client's socket
    shared       what differs when clients come and go
    holdings     the resources and shared objects that clients hold together
    readers      clients that have stopped reading their output

There are two ways in. With `name=`, the clients start the pool, and it ends after them:

    folders      where pools are found, who may use them, and what keeps one alive
    record       the file of the code and settings that a pool has used
    state        the file of its set-ups, for the process that follows one that was killed
    joining      the client: finding the right pool, or founding one
    starting     the client: starting its process
    recorded     the pool: starting from those files, and writing them
    server       the pool: the start and the end of its process

With `callq pool`, it is a service that clients `connect` to:

    addresses    where it is, and the greeting that comes before any pickle
    dialling     the client: reaching it, again and again
    served       the pool: whose settings count, and swaps that outlast it
    service      the pool: its address, and draining
"""
