"""Running plans: what happens on each call."""
