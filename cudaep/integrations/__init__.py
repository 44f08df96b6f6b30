"""cudaep in other tools. Each module needs the extra of its name."""
