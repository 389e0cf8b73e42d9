"""What can run: problems, devices, solvers and their kernels."""
