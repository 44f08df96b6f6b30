import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import cudaep
import cudaep.onnxruntime
from cudaep.runtime.device_calls import LEAST_REPEATS
from cudaep.runtime.route import IN_PLACE_BYTES
from tests.models import draw, model
from tests.runtime.cases import DOUBLE, DOUBLE_2D, GATHER, address, ramp

pytestmark = pytest.mark.gpu

COUNTS = pytest.mark.parametrize("count", [5, IN_PLACE_BYTES // 4])
SLOW_CYCLES = 400_000_000  # a fifth of a second
SPIN = """extern "C" __global__ void spin(long long cycles) {
    for (long long start = clock64(); clock64() - start < cycles;) {}
}"""


@pytest.fixture
def device(monkeypatch):
    monkeypatch.setenv("CUDAEP_DEVICE", "cuda:0")


@pytest.fixture
def torch(device):
    torch = pytest.importorskip("torch")
    if not torch.cuda.is_available():
        pytest.skip("this PyTorch has no CUDA")
    return torch


@pytest.fixture
def cupy(device):
    return pytest.importorskip("cupy")


@COUNTS
def test_torch_both_ways_without_a_copy(torch, session, count):
    s = session(DOUBLE)
    for call in range(3):
        x = torch.arange(count, device="cuda", dtype=torch.float32) + call
        y = s.run({"x": x})["y"]
        taken = torch.from_dlpack(y)
        assert taken.data_ptr() == address(y)
        del y
        out = torch.empty_like(x)
        assert s.run({"x": -x}, out={"y": out})["y"] is out
        assert torch.equal(taken, 2 * x)
        assert torch.equal(out, -2 * x)
    assert s.metrics().htod_bytes == 0


@COUNTS
def test_cupy_both_ways_without_a_copy(cupy, session, count):
    s = session(DOUBLE)
    for call in range(3):
        x = cupy.asarray(ramp(count, call))
        y = s.run({"x": x})["y"]
        taken, out = cupy.from_dlpack(y), cupy.empty_like(x)
        assert taken.data.ptr == address(y)
        del y
        s.run({"x": x[::-1]}, out={"y": out})
        assert np.array_equal(taken.get(), 2 * ramp(count, call))
        assert np.array_equal(out.get(), 2 * ramp(count, call)[::-1])
    assert s.metrics().htod_bytes == 0


def test_torch_views(torch, session):
    s, base = session(DOUBLE_2D), torch.from_numpy(draw(6, 10)).cuda()
    for x in (base.T, base[1::2, 1::3], base[:1].expand(4, 10), base[:0]):
        out = torch.empty(x.shape[1], x.shape[0], device="cuda").T
        s.run({"x": x}, out={"y": out})
        assert torch.equal(out, 2 * x)


@pytest.mark.parametrize("name", ["bfloat16", "float16", "bool"])
def test_torch_dtypes_on_the_device_and_the_host(torch, session, name):
    s, x = session(f"({name}[N] x) => (y) {{ y = Identity(x) }}"), torch.arange(3).to(getattr(torch, name))
    assert torch.equal(torch.from_dlpack(s.run({"x": x.cuda()})["y"]).cpu(), x)
    for on_host in (x, x.pin_memory()):
        assert s.run({"x": on_host})["y"].astype(np.float32).tolist() == x.float().tolist()


def test_a_torch_tensor_of_the_wrong_type(torch, session):
    with pytest.raises(cudaep.InputError, match="float64"):
        session(DOUBLE).run({"x": torch.zeros(2, device="cuda", dtype=torch.float64)})


@COUNTS
@pytest.mark.parametrize("named", [True, False])
def test_a_slow_torch_producer(torch, session, count, named):
    s, x, side = session(DOUBLE), torch.zeros(count, device="cuda"), torch.cuda.Stream()
    s.warm_up({"x": x})
    for value in (1, 2, 3):
        with torch.cuda.stream(side):
            torch.cuda._sleep(SLOW_CYCLES)
            x.fill_(value)
            y = torch.from_dlpack(s.run({"x": x}, stream=side if named else None)["y"])
            busy = not side.query()
            assert bool((y == 2 * value).all())
    assert busy or not named  # by the last call, nothing is left to load that would make the host wait


def test_a_repeated_call_follows_whichever_torch_stream_is_current(torch, session):
    s, x, y = session(DOUBLE), torch.zeros(5, device="cuda"), torch.zeros(5, device="cuda")
    streams = torch.cuda.default_stream(), torch.cuda.Stream(), torch.cuda.Stream()
    torch.cuda.synchronize()
    for call in range(2 * LEAST_REPEATS):
        with torch.cuda.stream(streams[call % 3]):
            torch.cuda._sleep(SLOW_CYCLES // 100)
            x.fill_(call)
            s.run({"x": x}, out={"y": y})
        assert y.tolist() == [2 * call] * 5
    with pytest.raises(cudaep.InputError, match="negated"):
        s.run({"x": x._neg_view()}, out={"y": y})
    for _ in range(5):
        s.run({"x": x}, out={"y": y})
    with pytest.raises(cudaep.InputError, match="negated"):
        s.run({"x": x}, out={"y": y._neg_view()})
    x.resize_(4)
    with pytest.raises(cudaep.InputError, match=r"the output is float32 \[4\]"):
        s.run({"x": x}, out={"y": y})


def test_a_repeated_call_reports_each_bad_index_itself(torch, session):
    s, rows = session(GATHER), torch.zeros(1, dtype=torch.int64, device="cuda")
    inputs, out = {"table": torch.ones(3, 4, device="cuda"), "rows": rows}, {"y": torch.zeros(1, 4, device="cuda")}
    for _ in range(200):
        for _ in range(LEAST_REPEATS):
            s.run(inputs, out=out)
        rows.fill_(3)
        with pytest.raises(cudaep.InputError, match="index 3"):
            s.run(inputs, out=out)
        rows.fill_(0)


def test_a_slow_cupy_producer(cupy, session):
    s, x, spin = session(DOUBLE), cupy.zeros(5, cupy.float32), cupy.RawKernel(SPIN, "spin")
    s.warm_up({"x": x})
    side = cupy.cuda.Stream(non_blocking=True)
    for value, stream in enumerate((side, None, side), 1):
        with side:
            spin((1,), (1,), (np.int64(SLOW_CYCLES),))
            x.fill(value)
            assert cupy.from_dlpack(s.run({"x": x}, stream=stream)["y"]).get().tolist() == [2 * value] * 5


def test_a_dropped_result_is_not_overwritten_while_torch_still_reads_it(torch, session):
    s, ones, zeros = session(DOUBLE), torch.ones(5, device="cuda"), torch.zeros(5, device="cuda")
    for stream in (torch.cuda.default_stream(), torch.cuda.Stream()):
        torch.cuda.synchronize()
        y = s.run({"x": ones})["y"]
        with torch.cuda.stream(stream):
            taken = torch.from_dlpack(y)
            torch.cuda._sleep(SLOW_CYCLES)
            copy = taken.clone()
        del y, taken
        s.run({"x": zeros})
        stream.synchronize()
        assert copy.tolist() == [2] * 5


def test_torch_works_in_another_thread_during_captures(torch, session):
    w = draw(64, 64)
    s = session("(float[N, 64] x) => (y) { p = MatMul(x, w)  y = Relu(p) }", {"w": w}, capture="required")
    started, stop = threading.Event(), threading.Event()

    def work():
        while not stop.is_set():
            a = torch.ones(256, 256, device="cuda")
            total = (a @ a).sum().item()
            del a
            torch.cuda.empty_cache()  # so that every turn allocates and frees in the driver
            started.set()
            assert total == 256**3

    with ThreadPoolExecutor(1) as pool:
        other = pool.submit(work)
        try:
            started.wait(60)
            for rows in range(1, 101):
                x = draw(rows, 64)
                s.warm_up({"x": x})
                np.testing.assert_allclose(s.run({"x": x})["y"], np.maximum(x @ w, 0), atol=1e-4)
        finally:
            stop.set()
        other.result()
    assert s.metrics().captures == 100


@pytest.fixture
def jax(device, monkeypatch):
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    jax = pytest.importorskip("jax")
    if jax.default_backend() != "gpu":
        pytest.skip("this JAX has no CUDA")
    return jax


def slowly(jax, value, x):
    """`x + value`, after products that keep the GPU busy for a while."""

    def compute(value, x):
        ones = jax.numpy.full((4096, 4096), 1 + 0 * value)
        return x + value * jax.lax.fori_loop(0, 200, lambda _, a: a @ a / 4096, ones)[0, 0]

    return jax.jit(compute)(np.float32(value), x)


@COUNTS
def test_jax_both_ways_without_a_copy(jax, session, count):
    s, kept = session(DOUBLE), []
    for call in range(3):
        y = s.run({"x": jax.numpy.asarray(ramp(count, call))})["y"]
        kept.append(jax.dlpack.from_dlpack(y))
        assert kept[-1].unsafe_buffer_pointer() == address(y)
    assert all(np.array_equal(taken, 2 * ramp(count, call)) for call, taken in enumerate(kept))
    assert s.metrics().htod_bytes == 0


def test_jax_arrays_are_never_written(jax, session):
    x = jax.numpy.ones(5)
    with pytest.raises(cudaep.InputError, match="read-only"):
        session(DOUBLE).run({"x": x}, out={"y": jax.numpy.zeros(5)})


def test_jax_bfloat16_on_the_device_and_the_host(jax, session):
    s, x = session("(bfloat16[N] x) => (y) { y = Add(x, x) }"), jax.numpy.arange(3, dtype="bfloat16")
    assert jax.dlpack.from_dlpack(s.run({"x": x})["y"]).tolist() == [0, 2, 4]
    assert s.run({"x": jax.device_put(x, jax.devices("cpu")[0])})["y"].tolist() == [0, 2, 4]


def test_a_slow_jax_producer_and_a_slow_jax_consumer(jax, cupy, session):
    s, zeros, side = session(DOUBLE), jax.numpy.zeros(5), cupy.cuda.Stream(non_blocking=True)
    s.warm_up({"x": zeros})
    for value, stream in enumerate((None, side, side), 1):
        y = jax.dlpack.from_dlpack(s.run({"x": slowly(jax, value, zeros)}, stream=stream)["y"])
        total = slowly(jax, 10, y)
        del y
        for _ in range(3):  # any of these might be given the memory that JAX has yet to read
            s.run({"x": zeros}, stream=stream)
        assert total.tolist() == [2 * value + 10] * 5


def test_raw_torch_pointers_through_an_io_binding(torch):
    session, side = cudaep.onnxruntime.InferenceSession(model(DOUBLE).SerializeToString()), torch.cuda.Stream()
    binding = session.io_binding()
    for value, stream in enumerate((torch.cuda.default_stream(), side) * 2, 1):
        with torch.cuda.stream(stream):
            x, y = torch.zeros(5, device="cuda"), torch.empty(5, device="cuda")
            torch.cuda._sleep(SLOW_CYCLES // 10)
            x.fill_(value)
            binding.bind_input("x", "cuda", 0, np.float32, x.shape, x.data_ptr())
            binding.bind_output("y", "cuda", 0, np.float32, y.shape, y.data_ptr())
            if stream is side:
                binding.synchronize_inputs()
            session.run_with_iobinding(binding)
            assert y.tolist() == torch.from_dlpack(binding.get_outputs()[0]).tolist() == [2 * value] * 5


def test_float8_passes_to_and_from_torch(torch, session):
    x = torch.tensor([0.5, -2, 448], device="cuda").to(torch.float8_e4m3fn)
    y = torch.from_dlpack(session("(float8e4m3fn[N] x) => (y) { y = Identity(x) }").run({"x": x})["y"])
    assert y.dtype == x.dtype and y.float().tolist() == [0.5, -2, 448]
