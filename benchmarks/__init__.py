"""Time cudaep beside its peers, and check every answer. docs/performance.md has the commands and the method.

`python -m benchmarks` times the rows of rows.py. Each of the `engines` prepares in a worker process, measure.py and
decoding.py time it, and results.py checks its outputs. `loading`, `starting`, `paging`, `sharing`, `operators` and
`overhead` are programs of their own. Each writes JSON, which `report` turns into the tables of the docs.
"""

import os

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # or importing ONNX Runtime starts an uploader
