"""Time models quantized to 8 bits beside ONNX Runtime's CUDA provider, and check them against its CPU provider.

One code that rounds the other way moves all that follows it, so no two engines agree closely on a deep model. The
limit is the distance between the CPU provider's answers for the quantized model and for the float one.
"""

import argparse
import multiprocessing
import sys
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from operator import itemgetter
from pathlib import Path

import cudaep
from benchmarks import feeds, models
from benchmarks.integer.recipes import quantize
from benchmarks.measure import Runner, median_ms
from benchmarks.results import relative_error
from benchmarks.rows import Row

TARGET = 1.0  # speed-up over ONNX Runtime, for both ways of calling
CASES = {
    "minilm-dynamic": ("minilm-fp32", [(1, 128), (32, 128)]),
    "bert-dynamic": ("bert-base-fp32", [(1, 128), (8, 128)]),
    "resnet50-qdq": ("resnet50-fp16", [(1,), (32,)]),
    "resnet50-qoperator": ("resnet50-fp16", [(1,), (32,)]),
}


def _compare(name: str, path: Path) -> bool:
    from benchmarks.engines import gpu, ort_cuda  # the processes that quantize need no GPU

    ours, theirs = cudaep.Session(path), ort_cuda.open_session(path, {}, {})
    exact, plain = (
        ort_cuda.ort.InferenceSession(file, providers=["CPUExecutionProvider"])
        for file in (path, path.with_name("float.onnx"))
    )
    passed = True
    for shape in CASES[name][1]:
        row = Row("forward", name, shape)
        feed = feeds.random_feed(row, path)
        expected = exact.run(None, feed)[0]
        limit = relative_error(plain.run(None, feed)[0], expected)
        ways = {
            "device": (
                gpu.device_runner(row, path, lambda _, outputs: partial(ours.run, out=outputs)),
                gpu.device_runner(row, path, partial(ort_cuda.bind, theirs)),
            ),
            "numpy": (
                Runner(ours.run, fetch=itemgetter(ours.outputs[0].name)),
                Runner(partial(theirs.run, None), fetch=itemgetter(0)),
            ),
        }
        for way, runners in ways.items():
            times, errors = [], []
            for runner in runners:
                ms, result = median_ms(runner.run, runner.place(feed))
                times.append(ms)
                errors.append(relative_error(runner.fetch(result), expected))
            metrics = ours.metrics()
            passed &= errors[0] < limit and times[1] / times[0] >= TARGET and not metrics.fallbacks
            print(
                f"{row.name} {way}: cudaep {times[0]:.3f} ms, ORT {times[1]:.3f} ms, {times[1] / times[0]:.1f}x; "
                f"errors {errors[0]:.1e} and {errors[1]:.1e}, limit {limit:.1e}; "
                f"{metrics.captures} captures, {metrics.fallbacks} fallbacks",
                flush=True,
            )
    return passed


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.integer", description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--models", type=Path, metavar="FOLDER", help="ready float models, each NAME/model.onnx")
    parser.add_argument("--quantized", type=Path, default=models.BUILT, metavar="FOLDER", help="where to keep these")
    args = parser.parse_args()

    paths = {name: args.quantized / name / "model.onnx" for name in args.cases}
    with ProcessPoolExecutor(mp_context=multiprocessing.get_context("spawn")) as pool:
        jobs = [
            pool.submit(quantize, models.provide(source, args.models), paths[name], name.partition("-")[2], shapes[0])
            for name, (source, shapes) in CASES.items()
            if name in paths and not paths[name].exists()
        ]
        for job in jobs:
            job.result()
    return 0 if all([_compare(name, path) for name, path in paths.items()]) else 1  # noqa: C419 - run them all


if __name__ == "__main__":
    sys.exit(main())
