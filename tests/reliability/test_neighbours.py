"""What other processes and other libraries do to the GPU in the middle of our calls."""

import subprocess
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
import pytest

import cudaep
from tests.reliability.processes import GRAPH
from tests.reliability.test_threads import repeating
from tests.residency.paged import at_random, ids, resident
from tests.runtime.cases import host, on_device

pytestmark = pytest.mark.gpu

HOG = """
import sys
from cudaep import OutOfMemoryError
from cudaep.device import open_device

device, held, nbytes = open_device("cuda:0"), [], 1 << 37
print(flush=True)
sys.stdin.readline()
while nbytes >= 1 << 20:
    try:
        held.append(device.allocate(nbytes))
    except OutOfMemoryError:
        nbytes //= 2
print(flush=True)
sys.stdin.readline()
for address in held:
    device.free(address)
print(flush=True)
"""


@contextmanager
def taking_all(hog):
    """Gives a function that waits until the other process has every free byte."""
    try:
        print(file=hog.stdin, flush=True)
        yield hog.stdout.readline
    finally:
        print(file=hog.stdin, flush=True)
        hog.stdout.readline()


@pytest.mark.alone
def test_another_process_takes_the_free_memory():
    counts = 3, 70, 5000, 400_000
    expected = dict(zip(counts, resident(GRAPH, *map(ids, counts)), strict=True))
    refused = []

    def attempt(session, count, place=np.asarray):
        try:
            y = host(session().run({"ids": place(ids(count)["ids"])})["y"])
        except cudaep.OutOfMemoryError as error:
            return refused.append(f"{count}: {error}")
        assert np.array_equal(y, expected[count])

    def everything():
        for count in counts:
            for place in np.asarray, np.asarray, on_device:
                attempt(lambda: warm, count, place)
        attempt(lambda: asleep, 3)
        attempt(lambda: cudaep.Session(GRAPH), 3)

    with (
        subprocess.Popen([sys.executable, "-c", HOG], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as hog,
        cudaep.Session(GRAPH) as warm,
        cudaep.Session(GRAPH) as asleep,
        warnings.catch_warnings(action="ignore", category=RuntimeWarning),  # that weights stay on the host
    ):
        warm.warm_up(ids(3))
        asleep.sleep()
        assert hog.stdout.readline()
        with taking_all(hog) as has_all, ThreadPoolExecutor(1) as pool:
            taken = pool.submit(has_all)
            while not taken.done():
                assert np.array_equal(warm.run(ids(3))["y"], expected[3])
            everything()
        assert refused
        print(*refused, sep="\n")
        refused.clear()
        everything()
        assert not refused


@contextmanager
def in_primary_context():
    """The driver, as another library's thread uses it."""
    from cuda.bindings import driver

    driver.cuInit(0)
    driver.cuCtxPushCurrent(driver.cuDevicePrimaryCtxRetain(0)[1])
    try:
        yield driver
    finally:
        driver.cuCtxPopCurrent()


@pytest.mark.parametrize("placement", [None, at_random(1)], ids=["resident", "paged"])
def test_another_thread_waits_for_the_whole_gpu_during_captures(placement):
    feeds = [ids(count) for count in range(1, 100)]
    expected = resident(GRAPH, *feeds)

    def synchronize():
        with in_primary_context() as driver:
            assert driver.cuCtxSynchronize() == (driver.CUresult.CUDA_SUCCESS,)

    with cudaep.Session(GRAPH, capture="required", placement=placement) as session, repeating(synchronize):
        for feed, want in zip(feeds, expected, strict=True):
            session.warm_up(feed)
            assert np.array_equal(session.run(feed)["y"], want)


def test_a_session_lives_its_life_during_another_librarys_capture():
    """In the strictest mode, which is PyTorch's default."""
    expected = resident(GRAPH, ids(3), ids(3), ids(9000))
    with in_primary_context() as driver, ThreadPoolExecutor(1) as pool:
        _, stream = driver.cuStreamCreate(driver.CUstream_flags.CU_STREAM_NON_BLOCKING)
        driver.cuStreamBeginCapture(stream, driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_GLOBAL)
        try:
            got = pool.submit(resident, GRAPH, ids(3), ids(3), ids(9000)).result()
        finally:
            status, _ = driver.cuStreamEndCapture(stream)
    assert status == driver.CUresult.CUDA_SUCCESS and all(map(np.array_equal, got, expected))
