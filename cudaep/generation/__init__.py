"""The token loop of a language model: its cache, its steps and its text."""
