"""The `cudaep` command."""
