"""Models under memory limits, beside the floor that the link sets."""
