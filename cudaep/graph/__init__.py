"""Reading a model. Its weights stay ranges of its files."""
