"""What planning makes: symbolic sizes, steps, weights and scratch. It is plain data."""
