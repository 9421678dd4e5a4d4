"""How functions, classes, globals and results travel between processes."""
