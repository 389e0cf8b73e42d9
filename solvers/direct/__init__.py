"""The solver that takes every valid problem."""
