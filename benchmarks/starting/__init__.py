"""A new process, from its start to its first result."""
