"""Layers with few channels to a group, from tiles in shared memory."""
