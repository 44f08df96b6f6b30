"""Weights: loading and packing them, where each lives, and moving them."""
