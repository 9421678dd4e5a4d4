"""A pool in a process of its own, which several processes share.

    client's process                         pool's process
    Client ── Connection ── Unix socket ──── Peer ── SharedPool ── workers

The client and the pool are the same as in any queue. Only the mailbox between them differs. Over
TCP, a tunnel through the remote workers' transport takes the place of the socket.

    Both ends
    messages        the messages besides requests and notices, and the encoding of them all
    endpoint        one end of the socket
    sockets         listening at a path, and connecting to one

    The client's side
    connection      its mailbox, which connects again after a fork or the pool's death
    history         what it must tell a pool that it joins
    outstanding     what the pool has yet to answer

    The pool's side
    socket_mailbox  its mailbox, which accepts clients
    peer            one client's socket
    shared_pool     what differs when clients come and go
    holdings        the resources and shared objects that clients hold together
    session_keys    the keys of sessions, kept so that the next process can report them lost
    slow_readers    clients that have stopped reading their output

There are two ways in. With `name=`, the clients start the pool, and it ends after them:

    folders         where pools are found, who may use them, and what keeps one alive
    record          the file of the code and settings that a pool has used
    state           the file of its set-ups, for the process that follows one that was killed
    joining         the client: finding the right pool, or creating one
    starting        the client: starting its process
    recorded_pool   the pool: starting from those files, and writing them
    server          the pool: the start and the end of its process

With `callq pool`, it is a service that clients `connect` to:

    addresses       where it is, and the greeting that comes before any pickle
    dialling        the client: connecting and reconnecting
    served_pool     the pool: whose settings count, and swaps that outlast it
    service         the pool: its address, and draining
"""
