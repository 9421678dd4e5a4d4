"""What crosses between a queue and its workers, and how it is pickled."""
