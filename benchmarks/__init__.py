"""Time cudaep beside its peers, and check every answer: `python -m benchmarks --help`."""

import os

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # or importing ONNX Runtime starts an uploader
