"""How each kind of object is pickled, in calls and in results."""
