import functools
import os
import signal

import pytest

from cudaep.device import open_device
from cudaep.errors import DeviceError

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # onnxruntime reads it when it is imported


@functools.cache
def gpu_problem():
    try:
        open_device("cuda:0")
    except (DeviceError, ImportError) as error:
        return str(error)
    return None


def pytest_addoption(parser):
    parser.addoption("--require-gpu", action="store_true", help="fail, and do not skip, when there is no GPU")
    parser.addoption(
        "--alone", action="store_true", help="nothing else needs the GPU, so a test may take all its memory"
    )


def pytest_configure(config):
    config.addinivalue_line("markers", "gpu: needs a real GPU")
    config.addinivalue_line("markers", "alone: takes all of the GPU's memory, and so runs only with --alone")
    if config.getoption("--require-gpu") and gpu_problem():
        pytest.exit(f"--require-gpu: {gpu_problem()}", returncode=1)
    os.environ.setdefault("CUDAEP_DEVICE", "emulator" if gpu_problem() else "cuda:0")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and gpu_problem():
        pytest.skip("no GPU")
    if item.get_closest_marker("alone") and not item.config.getoption("--alone"):
        pytest.skip("it takes all of the GPU's memory: pass --alone")


@pytest.fixture
def device():
    return os.environ["CUDAEP_DEVICE"]


def pytest_terminal_summary(terminalreporter):
    reports = [report for kind in ("passed", "failed") for report in terminalreporter.stats.get(kind, [])]
    if outcomes := [value for report in reports for name, value in report.user_properties if name == "conformance"]:
        from tests.conformance.cases import summary

        terminalreporter.write_line("\n".join(summary(outcomes)))


@pytest.fixture
def interruptible():
    """A job that a shell starts in the background ignores Ctrl-C."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)
