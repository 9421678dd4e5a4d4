"""The loop that every worker runs, and what a task sees of it."""
