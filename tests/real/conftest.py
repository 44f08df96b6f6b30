import os
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def real_models():
    if "CUDAEP_REAL_MODELS" not in os.environ:
        pytest.fail("run scripts/export-models FOLDER, and set CUDAEP_REAL_MODELS=FOLDER", pytrace=False)
    return Path(os.environ["CUDAEP_REAL_MODELS"])
