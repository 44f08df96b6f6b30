"""Several models under one limit, which evict each other."""
