"""Models that need the host in the course of a run: segments, each a plan, with seams between them."""
