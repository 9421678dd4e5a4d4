"""A script's functions, classes and globals, which travel by value and last in each worker."""
