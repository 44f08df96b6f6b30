"""A small model, and scripts that use it in a process of their own."""

import hashlib
import subprocess
import sys
from pathlib import Path

import cudaep
from tests.residency.paged import ids, layers

GRAPH = layers((32, 64, 16))


def start(script):
    prelude = f"from {__name__} import GRAPH, cudaep, digest, ids\nif True:"
    command = sys.executable, "-c", prelude + script
    return subprocess.Popen(command, text=True, stdout=subprocess.PIPE, cwd=Path(__file__).parents[2])


def words_of(process):
    try:
        output, _ = process.communicate(timeout=120)
    finally:
        process.kill()
    assert process.returncode == 0
    return output.split()


def python(script):
    return words_of(start(script))


def digest(**options):
    with cudaep.Session(GRAPH, **options) as session:
        return hashlib.sha256(b"".join(session.run(ids(n))["y"].tobytes() for n in (1, 9, 9, 9, 40))).hexdigest()
