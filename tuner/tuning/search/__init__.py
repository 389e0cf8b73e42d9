"""Decides which configs of a problem are tried, and which of them become records."""
