"""Time cudaep beside its peers, and check every answer: `python -m benchmarks --help`."""
