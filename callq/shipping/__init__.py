"""How functions, classes and globals travel to a worker. It imports nothing else of callq."""
