"""The solvers of batch, instance and group norms."""
