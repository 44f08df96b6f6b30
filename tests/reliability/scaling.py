"""How opening grows with a graph: `python -m tests.reliability.scaling MODEL 1 1 10` opens so many copies as one."""

import multiprocessing
import re
import shutil
import sys
import tempfile
import time
from pathlib import Path

import onnx
import onnx.compose

import cudaep
from cudaep.kernels.compilers import compilers
from tests.models import model


def side_by_side(path, copies, folder):
    """Each copy has inputs and weights of its own."""
    one = onnx.load(path, load_external_data=False)
    whole = onnx.ModelProto(ir_version=one.ir_version, opset_import=one.opset_import)
    for copy in range(copies):
        graph = onnx.compose.add_prefix_graph(one.graph, f"{copy}.")
        for entry in (entry for tensor in graph.initializer for entry in tensor.external_data):
            if entry.key == "location":
                source, entry.value = path.parent / entry.value, f"{copy}.{entry.value}"
                if not (folder / entry.value).exists():
                    shutil.copyfile(source, folder / entry.value)
        whole.graph.MergeFrom(graph)
    onnx.save(whole, folder / f"{copies}.onnx")
    return folder / f"{copies}.onnx", len(whole.graph.node)


def _resident_mib():
    """At its peak."""
    return int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) >> 10


def opening(path):
    cudaep.run(model("(float[2] x) => (y) { y = Neg(x) }"), {"x": [1, 2]})  # imports, and the driver
    began, before = time.perf_counter(), _resident_mib()
    with cudaep.Session(path) as session:
        found = time.perf_counter() - began, _resident_mib() - before, session.metrics().device_bytes >> 20
    compilers.wait()  # so that only the first size is measured with a cold cache
    return found


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        for copies in map(int, sys.argv[2:]):
            path, nodes = side_by_side(Path(sys.argv[1]), copies, Path(folder))
            with multiprocessing.get_context("spawn").Pool(1) as fresh:
                seconds, host, device = fresh.apply(opening, [path])
            print(
                f"{nodes:,} nodes: {seconds:.2f} s, {host} MiB more on the host, {device} MiB on the device", flush=True
            )
