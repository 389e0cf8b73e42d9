"""The operations: for each, the frozen value that describes one of its problems."""
