"""Benchmarks of the current choices, verdicts between two of them, and the HTML report."""
