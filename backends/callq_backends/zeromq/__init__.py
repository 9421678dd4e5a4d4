"""The parts of the zmq backend."""
