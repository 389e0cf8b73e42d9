"""The NumPy side of the solvers."""
