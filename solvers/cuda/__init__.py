"""Compiling and launching the kernels that plans name."""
