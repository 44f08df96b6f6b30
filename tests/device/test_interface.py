"""What holds for every device: the GPU where there is one, and else the emulator."""

import threading
import uuid
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from cudaep.dtypes import BFLOAT16, FLOAT16, FLOAT32, FLOAT64
from cudaep.errors import CompileError, DeviceError, OutOfMemoryError
from cudaep.plan.steps import Convolution, Gemm, Given, Kernel, Launch, Matrix

WORKSPACE = 8 << 20
NUMBERS = np.arange(256, dtype=np.int64)


def add(bench, out, x, amount, blocks=2, **options):
    kernel = bench.kernel("i64* out, const i64* x, i64 amount", "out[i] = x[i] + amount;")
    return Launch(kernel, blocks, 128, (out, x, amount), **options)


def numbers_at(bench, address):
    return bench.get(address, 256, np.int64).tolist()


def draw(seed, shape, dtype):
    """Small integers, whose sums are exact in any order."""
    return np.random.default_rng(seed).integers(-2, 3, shape).astype(dtype)


def test_the_device_describes_itself(bench, device):
    free, total = bench.device.memory_info()
    assert 0 < free <= total
    assert bench.device.name.startswith(device) and bench.device.description
    assert bench.device.traits.arch >= 75 and bench.device.traits.multiprocessors > 0
    assert bench.device.dlpack_device[0] == (12 if device == "emulator" else 2)


def test_too_large_an_allocation_is_refused_and_the_next_works(bench):
    with pytest.raises(OutOfMemoryError):
        bench.device.allocate(2 * bench.device.memory_info()[1])
    assert bench.allocate(3) % 256 == 0


def test_copies_run_in_the_order_of_their_stream(bench):
    (source, _), (target, _) = bench.pinned(NUMBERS), bench.pinned(-NUMBERS)
    a, b = bench.allocate(2048), bench.allocate(2048)
    bench.stream.upload(a, source.ctypes.data, 2048)
    bench.stream.copy(b, a, 2048)
    bench.stream.zero(b + 8, 9)
    bench.stream.download(target.ctypes.data, b, 2048)
    bench.stream.wait()
    assert target.tolist() == [0, 0, 0, *range(3, 256)]


def test_copies_of_no_bytes_do_nothing(bench):
    address, host = bench.put(NUMBERS), -NUMBERS
    bench.stream.upload(address, host.ctypes.data, 0)
    bench.stream.download(host.ctypes.data, address, 0)
    bench.stream.copy(address, address + 8, 0)
    bench.stream.zero(address + 8, 0)
    assert numbers_at(bench, address) == NUMBERS.tolist() == (-host).tolist()


def test_a_fence_orders_two_streams(bench):
    address, (result, _) = bench.put(NUMBERS), bench.pinned(NUMBERS)
    other, event = bench.closing(bench.device.stream()), bench.closing(bench.device.event())
    bench.program(*[add(bench, address, address, 1)] * 50).launch(bench.stream, bench.registers())
    bench.stream.record(event)
    other.wait_for(event)
    other.record(event)  # the wait keeps to the record before it
    other.download(result.ctypes.data, address, 2048)
    other.wait()
    assert result.tolist() == (NUMBERS + 50).tolist()


@pytest.mark.parametrize("way", ["poll", "event", "device"])
def test_the_host_can_wait_for_work(bench, way):
    address, (result, _) = bench.put(NUMBERS), bench.pinned(-NUMBERS)
    event = bench.closing(bench.device.event())
    assert event.passed()
    bench.stream.download(result.ctypes.data, address, 2048)
    bench.stream.record(event)
    while way == "poll" and not event.passed():
        pass
    if way != "poll":
        (event if way == "event" else bench.device).wait()
    assert result.tolist() == NUMBERS.tolist()
    assert event.passed()


def test_a_borrowed_stream_is_its_owners_and_outlives_the_loan(bench):
    address = bench.put(NUMBERS)
    borrowed = bench.device.borrow_stream(bench.stream.handle)
    assert borrowed.handle == bench.stream.handle
    borrowed.zero(address, 2048)
    borrowed.close()
    assert numbers_at(bench, address) == [0] * 256


def test_streams_0_and_1_are_the_same(bench):
    address = bench.put(NUMBERS)
    bench.closing(bench.device.borrow_stream(0)).zero(address, 2048)
    bench.closing(bench.device.borrow_stream(1)).wait()
    assert numbers_at(bench, address) == [0] * 256


def test_a_page_shows_at_every_address_that_maps_it(bench):
    device, granule = bench.device, bench.device.granule
    base, page, values = device.reserve(2 * granule), device.create_page(), np.arange(8)
    device.map_page(base, page)
    device.map_page(base + granule, page)
    bench.stream.upload(base, values.ctypes.data, values.nbytes)
    bench.stream.wait()
    device.unmap(base, granule)
    np.testing.assert_array_equal(bench.get(base + granule, 8, values.dtype), values)
    device.unmap(base + granule, granule)
    device.release_page(page)
    device.unreserve(base, 2 * granule)


def test_mappings_join_into_one_range_and_come_and_go_one_by_one(bench):
    device, granule = bench.device, bench.device.granule
    if granule is None:
        pytest.skip("no virtual memory management")
    base = device.reserve(4 * granule)
    device.map(base, granule)
    device.map(base + granule, 2 * granule)
    across = base + granule - 1024
    bench.run(add(bench, across, bench.put(NUMBERS), 1))
    assert numbers_at(bench, across) == (NUMBERS + 1).tolist()
    device.unmap(base + granule, 2 * granule)
    device.map(base + granule, granule)
    bench.stream.zero(base + granule, 1024)
    assert numbers_at(bench, across) == [*range(1, 129), *[0] * 128]
    device.unmap(base, granule)
    device.unmap(base + granule, granule)
    device.unreserve(base, 4 * granule)


def test_kernels_reach_pinned_memory(bench):
    (_, source), (result, target) = bench.pinned(NUMBERS), bench.pinned(NUMBERS)
    bench.run(add(bench, target, source, -(2**40)))
    assert result.tolist() == (NUMBERS - 2**40).tolist()


def test_each_launch_reads_the_registers_of_its_own_call(bench):
    address = bench.put(NUMBERS)
    program = bench.program(add(bench, bench.at(address), address, Given("amount"), Given("blocks")))
    for amount, blocks in (1, 2), (10, 1), (100, 0):
        registers = bench.registers(amount=amount, blocks=blocks)
        program.launch(bench.stream, registers)
        registers[:] = 0
    assert numbers_at(bench, address) == [*range(11, 139), *range(129, 257)]


def test_a_block_can_have_all_the_shared_memory(bench):
    nbytes, out = bench.device.traits.shared_bytes, bench.allocate(8192)
    body = """i64* last = (i64*)(dynamic_shared() + nbytes) - 1024;
              last[i] = i; __syncthreads(); out[i] = last[1023 - i];"""
    bench.run(Launch(bench.kernel("i64* out, i64 nbytes", body), 1, 1024, (out, nbytes), shared_bytes=nbytes))
    assert bench.get(out, 1024, np.int64).tolist() == list(range(1023, -1, -1))


def test_too_large_a_block_is_an_error(bench):
    with pytest.raises(DeviceError):
        bench.run(Launch(bench.kernel("", ""), 1, 2048, ()))


def test_a_kernel_is_compiled_once(bench, tmp_path, monkeypatch):
    monkeypatch.setenv("CUDAEP_CACHE_DIR", str(tmp_path))
    kernels = [bench.kernel("", f"/* {uuid.uuid4()} */") for _ in range(2)]
    assert bench.device.load([*kernels, kernels[0]]) == 2
    assert bench.device.load(kernels) == 0


def test_a_kernel_that_does_not_compile_keeps_the_log(bench):
    with pytest.raises(CompileError, match="misspelt"):
        bench.device.load([Kernel("broken", 'extern "C" __global__ void broken() { misspelt(); }')])


def test_capture_runs_nothing_and_each_replay_runs_once(bench):
    address = bench.put(NUMBERS)
    steps = add(bench, address, address, 1), add(bench, address, address, 1000, 0), add(bench, address, address, 10)
    graph = bench.closing(bench.program(*steps).capture(bench.registers()))
    bench.device.wait()
    assert numbers_at(bench, address) == NUMBERS.tolist()
    for _ in range(3):
        graph.launch(bench.stream, bench.registers())
    graph.close()
    assert numbers_at(bench, address) == (NUMBERS + 33).tolist()


def test_a_replay_moves_only_the_arguments_and_grids_of_movable_steps(bench):
    source, middle, outs = bench.put(NUMBERS), bench.allocate(2048), [bench.put(0 * NUMBERS) for _ in range(4)]
    program = bench.program(
        add(bench, middle, source, Given("amount")),
        add(bench, Given("out"), middle, Given("amount"), Given("blocks"), movable=True),
    )
    graph = bench.closing(program.capture(bench.registers(out=outs[0], amount=1000, blocks=1)))
    for amount in 1, 2, 3:
        graph.launch(bench.stream, bench.registers(out=outs[amount], amount=amount, blocks=2))
    assert [numbers_at(bench, out) for out in outs] == [[0] * 256, *((NUMBERS + 1000 + n).tolist() for n in (1, 2, 3))]


def test_close_can_be_repeated_and_queued_work_still_runs(bench):
    address, stream, event = bench.put(NUMBERS), bench.device.stream(), bench.device.event()
    program = bench.program(add(bench, address, address, 1))
    graph = program.capture(bench.registers())
    graph.launch(stream, bench.registers())
    stream.record(event)
    for thing in 2 * (graph, program, event, stream):
        thing.close()
    bench.device.wait()
    assert numbers_at(bench, address) == (NUMBERS + 1).tolist()


def test_threads_launch_and_capture_side_by_side(bench):
    addresses = [bench.put(NUMBERS) for _ in range(3)]
    programs = [bench.program(add(bench, address, address, 1)) for address in addresses]
    registers, start = bench.registers(), threading.Barrier(3)

    def work(program):
        start.wait()
        stream = bench.device.stream()
        for _ in range(10):
            program.launch(stream, registers)
            graph = program.capture(registers)
            graph.launch(stream, registers)
            stream.wait()
            graph.close()
        stream.close()

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(work, programs))
    assert [numbers_at(bench, address) for address in addresses] == [(NUMBERS + 20).tolist()] * 3


def matrix(bench, values, transposed=False, padding=0):
    """A batch of matrices on the device, with NaN between the rows."""
    stored = values.swapaxes(1, 2) if transposed else values
    stored = np.pad(stored, [(0, 0), (0, 0), (0, padding)], constant_values=np.nan)
    return Matrix(bench.at(bench.put(stored)), stored.shape[2], stored[0].size * (len(stored) > 1), transposed)


def perform(bench, step, captured):
    if captured:
        bench.closing(bench.program(step).capture(bench.registers())).launch(bench.stream, bench.registers())
    else:
        bench.run(step)


def multiply(bench, a, b, transposed=(False, False), padding=0, bias=None, residual=None, captured=False, **options):
    batch, (_, m, k), n = max(len(a), len(b)), a.shape, b.shape[2]
    blank = np.full((batch, m, n + padding), 7, a.dtype)
    out = bench.put(blank)
    step = Gemm(
        *(a.dtype, batch, m, n, k, matrix(bench, a, transposed[0], padding), matrix(bench, b, transposed[1], padding)),
        *(Matrix(bench.at(out), n + padding, blank[0].size), bench.at(bench.allocate(WORKSPACE)), WORKSPACE),
        bias=None if bias is None else bench.at(bench.put(bias)),
        residual=None if residual is None else matrix(bench, residual, padding=2 * padding),
        **options,
    )
    perform(bench, step, captured)
    result = bench.get(out, blank.shape, a.dtype).astype(np.float64)
    assert (result[..., n:] == 7).all()
    return result[..., :n]


def test_gemm_of_literal_matrices(bench):
    a, b = np.float32([[[1, 2, 3], [4, 5, 6]]]), np.float32([[[1, 0], [0, 1], [2, -1]]])
    extras = {"alpha": 2.0, "bias": np.float32([10, 20]), "residual": np.float32([[[100, 200], [300, 400]]])}
    assert multiply(bench, a, b, **extras).tolist() == [[[124, 218], [342, 418]]]


@pytest.mark.parametrize("dtype", [FLOAT16, BFLOAT16, FLOAT32, FLOAT64], ids=str)
@pytest.mark.parametrize("transposed", [(False, False), (False, True), (True, False), (True, True)], ids=str)
@pytest.mark.parametrize(("m", "n", "k", "padding"), [(16, 24, 32, 8), (5, 7, 3, 2), (1, 1, 1, 0)])
def test_gemm_reads_every_layout(bench, dtype, transposed, m, n, k, padding):
    a, b = draw(0, (1, m, k), dtype), draw(1, (1, k, n), dtype)
    np.testing.assert_array_equal(multiply(bench, a, b, transposed, padding), a.astype(float) @ b.astype(float))


@pytest.mark.parametrize("dtype", [FLOAT16, BFLOAT16, FLOAT32, FLOAT64], ids=str)
@pytest.mark.parametrize("batches", [(1, 1, 1), (3, 3, 3), (3, 1, 1), (1, 3, 3)], ids=str)
@pytest.mark.parametrize("extras", ["", "bias", "residual", "bias residual"])
def test_gemm_scales_and_adds_over_a_batch(bench, dtype, batches, extras):
    a, b = draw(0, (batches[0], 9, 16), dtype), draw(1, (batches[1], 16, 24), dtype)
    terms = {"bias": draw(2, 24, dtype), "residual": draw(3, (batches[2], 9, 24), dtype)}
    terms = {name: terms[name] for name in extras.split()}
    expected = 0.5 * a.astype(float) @ b.astype(float) + sum(term.astype(float) for term in terms.values())
    for captured in False, True:
        np.testing.assert_array_equal(multiply(bench, a, b, padding=8, alpha=0.5, captured=captured, **terms), expected)


def test_gemm_takes_addresses_that_are_only_aligned_to_an_element(bench):
    values = draw(0, 1 + 3 * 256, FLOAT16)
    a, b, _ = values[1:].astype(float).reshape(3, 16, 16)
    address = bench.put(values) + 2
    matrices = [Matrix(bench.at(address + 512 * i), 16) for i in range(3)]
    bench.run(Gemm(FLOAT16, 1, 16, 16, 16, *matrices, bench.at(bench.allocate(256)), 0, bias=bench.at(address)))
    np.testing.assert_array_equal(bench.get(address + 1024, (16, 16), FLOAT16), a @ b + a[0])


def test_gemm_sums_narrow_floats_in_float32(bench):
    a = np.repeat(np.float16([60000, -60000]), 2048).reshape(1, 1, -1)
    assert not multiply(bench, a, np.ones((1, 4096, 8), FLOAT16)).any()


def test_gemm_keeps_float32_accuracy_unless_tf32_is_allowed(bench):
    a, b = np.full((1, 128, 128), 1 + 2**-16, FLOAT32), np.eye(128, dtype=FLOAT32)[None]
    np.testing.assert_array_equal(multiply(bench, a, b), a)
    np.testing.assert_allclose(multiply(bench, a, b, tf32=True), a, rtol=1e-3)


def convolved(x, w, before, after, strides, dilations):
    """One window at a time, in float64."""
    x = np.pad(x.astype(float), [(0, 0), (0, 0), *zip(before, after, strict=True)])
    spans = (np.array(w.shape[2:]) - 1) * dilations + 1
    out = np.empty((len(x), len(w), *(x.shape[2:] - spans) // strides + 1))
    groups = x.shape[1] // w.shape[1]
    for place in np.ndindex(out.shape[2:]):
        starts = np.multiply(place, strides)
        window = x[:, :, *map(slice, starts, starts + spans, dilations)].reshape(len(x), groups, -1)
        sums = np.einsum("ngi,gfi->ngf", window, w.astype(float).reshape(groups, len(w) // groups, -1))
        out[:, :, *place] = sums.reshape(len(x), -1)
    return out


def convolve(bench, x, w, out_shape, geometry, relu=False, captured=False, **terms):
    def put(tensor):
        return bench.at(bench.put(np.moveaxis(tensor, min(1, tensor.ndim - 1), -1)))

    stored_shape = (out_shape[0], *out_shape[2:], out_shape[1])
    out = bench.put(np.full(stored_shape, 7, x.dtype))
    step = Convolution(
        *(x.dtype, put(x), x.shape, put(w), w.shape, bench.at(out), out_shape, *geometry),
        *(bench.at(bench.allocate(WORKSPACE)), WORKSPACE),
        relu=relu,
        **{name: put(term) for name, term in terms.items()},
    )
    perform(bench, step, captured)
    return np.moveaxis(bench.get(out, stored_shape, x.dtype), -1, 1).astype(float)


POINTWISE = (0, 0), (0, 0), (1, 1), (1, 1)
PADDED = (1, 1), (1, 1), (1, 1), (1, 1)


def test_convolution_of_a_literal_image_does_not_flip_the_window(bench):
    x, w = np.arange(9, dtype=FLOAT32).reshape(1, 1, 3, 3), np.float32([[[[1, 0], [0, 10]]]])
    assert convolve(bench, x, w, (1, 1, 2, 2), POINTWISE).tolist() == [[[[40, 51], [73, 84]]]]


@pytest.mark.parametrize("dtype", [FLOAT16, BFLOAT16, FLOAT32], ids=str)
@pytest.mark.parametrize(
    ("x_shape", "w_shape", "geometry"),
    [
        pytest.param((2, 8, 5, 6), (16, 8, 1, 1), POINTWISE, id="pointwise"),
        pytest.param((1, 3, 9, 8), (5, 3, 3, 3), ((1, 1), (1, 1), (2, 2), (1, 1)), id="odd channels"),
        pytest.param((2, 8, 7, 9), (8, 8, 3, 2), ((0, 2), (1, 0), (2, 1), (1, 2)), id="uneven pads and dilation"),
        pytest.param((2, 16, 5, 5), (32, 8, 3, 3), PADDED, id="groups"),
        pytest.param((1, 8, 5, 5), (8, 1, 3, 3), PADDED, id="depthwise"),
        pytest.param((1, 8, 4, 5, 3), (8, 8, 2, 3, 1), ((1, 0, 0), (1, 0, 0), (1, 2, 1), (1, 1, 1)), id="volume"),
    ],
)
def test_convolution_follows_its_geometry(bench, dtype, x_shape, w_shape, geometry):
    x, w, bias = draw(0, x_shape, dtype), draw(1, w_shape, dtype), draw(2, w_shape[0], dtype)
    expected = convolved(x, w, *geometry) + bias.astype(float).reshape(-1, *[1] * (x.ndim - 2))
    np.testing.assert_allclose(convolve(bench, x, w, expected.shape, geometry, bias=bias), expected, atol=1e-3)


@pytest.mark.parametrize("dtype", [FLOAT16, FLOAT32], ids=str)
@pytest.mark.parametrize("extras", ["", "bias", "residual", "bias residual"])
@pytest.mark.parametrize("relu", [False, True])
def test_convolution_adds_and_then_rectifies(bench, dtype, extras, relu):
    x, w = draw(0, (2, 8, 6, 5), dtype), draw(1, (16, 8, 3, 3), dtype)
    terms = {"bias": draw(2, (1, 16, 1, 1), dtype), "residual": draw(3, (2, 16, 6, 5), dtype)}
    terms = {name: terms[name] for name in extras.split()}
    expected = convolved(x, w, *PADDED) + sum(terms.values())
    for captured in False, True:
        result = convolve(bench, x, w, expected.shape, PADDED, relu, captured, **terms)
        np.testing.assert_allclose(result, np.maximum(expected, 0) if relu else expected, atol=1e-3)


@pytest.mark.parametrize("dtype", [FLOAT16, FLOAT32], ids=str)
@pytest.mark.parametrize("extras", ["", "bias", "bias residual"])
def test_nan_passes_through_the_relu_of_a_convolution(bench, dtype, extras):
    x, w = np.tile(np.array([np.nan, -1, 2], dtype), (1, 8, 1, 1)), np.ones((8, 8, 1, 1), dtype)
    terms = {"bias": np.zeros(8, dtype), "residual": np.zeros_like(x)}
    result = convolve(bench, x, w, x.shape, POINTWISE, relu=True, **{name: terms[name] for name in extras.split()})
    np.testing.assert_array_equal(result, np.tile([np.nan, 0, 16], (1, 8, 1, 1)))


def test_convolution_keeps_float32_accuracy(bench):
    x, w = np.full((1, 64, 16, 16), 1 + 2**-16, FLOAT32), np.eye(64, dtype=FLOAT32).reshape(64, 64, 1, 1)
    np.testing.assert_allclose(convolve(bench, x, w, x.shape, POINTWISE), x, rtol=2e-6)
