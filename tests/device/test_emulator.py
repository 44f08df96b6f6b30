"""The faults that the emulator must bring to light, and those that it stages on request."""

import dataclasses

import numpy as np
import pytest

from cudaep.device.emulator.device import Emulator
from cudaep.dtypes import FLOAT32, INT32
from cudaep.errors import CaptureError, DeviceError, OptionError, OutOfMemoryError
from cudaep.plan.steps import Convolution, Gemm, Kernel, Launch, Matrix
from cudaep.plan.traits import Traits


@pytest.fixture
def bench(bench_on):
    return bench_on(Emulator())


def launch(bench, body, out, blocks=1, threads=64, **options):
    return Launch(bench.kernel("i32* out, i64 zero", body), blocks, threads, (out, 0), **options)


def outcome(bench, body, **options):
    out = bench.allocate(256)
    bench.run(launch(bench, body, out, **options))
    return bench.get(out, 64, INT32).tolist()


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("load<4>(out + 1);", r"misaligned access at primitives.cuh:\d+"),
        ("store<2>(out + 1, {});", "misaligned access"),
        ("out[i] = *(i32*)((u8*)out + i);", r"misaligned access at probe.cu:6"),
        ("out[i] = i / zero;", "division by zero"),
        ("__shared__ i32 few[63]; few[i] = 1;", "index out of bounds.* thread 63 of block 0"),
        ("out[i + 1] = 1;", "illegal access.* thread 63 of block 0"),
        ("dynamic_shared()[i + 1] = 1;", "illegal access"),
        ("if (i != 5) out[i] = shuffle_xor(1, 1);", "lacks some of its 32 lanes"),
        ("if (i % 2) __syncthreads(); else __syncwarp();", "deadlock"),
        ("if (i % 2) shuffle_xor(1, 1); else __syncwarp();", "different operations"),
    ],
)
def test_a_faulty_kernel_fails_and_the_next_one_runs(bench, body, message):
    with pytest.raises(DeviceError, match=f"kernel 'probe' failed: .*{message}"):
        outcome(bench, body, shared_bytes=64)
    assert outcome(bench, "__syncthreads(); out[i] = shuffle_xor(i, 1);") == [i ^ 1 for i in range(64)]


def test_an_overlapping_kernel_must_wait_for_its_inputs(bench):
    kernel = Kernel("hasty", 'extern "C" __global__ void hasty() {}')
    bench.run(Launch(kernel, 1, 1, (), overlaps=False))
    with pytest.raises(DeviceError, match="wait_for_inputs"):
        bench.run(Launch(kernel, 1, 1, ()))


def test_arguments_must_match_parameters(bench):
    with pytest.raises(DeviceError, match="2 parameters, and got 1"):
        bench.run(Launch(bench.kernel("i64 a, i64 b", ""), 1, 1, (1,)))
    with pytest.raises(DeviceError, match="must have 64 bits"):
        bench.device.load([bench.kernel("i32 a", "")])


def test_barriers_do_not_wait_for_threads_that_exited(bench):
    body = """__shared__ i32 slots[40]; if (i >= 40) return;
              slots[i] = i; __syncwarp(); __syncthreads(); out[i] = slots[39 - i];"""
    assert outcome(bench, body, threads=100) == [*range(39, -1, -1), *[-1] * 24]


def test_fresh_memory_and_each_blocks_shared_memory_are_poisoned(bench):
    assert np.isnan(bench.get(bench.allocate(40), 10, FLOAT32)).all()
    body = """__shared__ i32 fixed; i32& dynamic = *(i32*)dynamic_shared();
              out[i] = fixed + dynamic; fixed = dynamic = 5;"""
    assert outcome(bench, body, blocks=64, threads=1, shared_bytes=4) == [-2] * 64


@pytest.mark.parametrize(("blocks", "threads", "other"), [(1, 64, 1), (1, 64, 32), (64, 1, 1)])
def test_the_order_of_lanes_warps_and_blocks_follows_the_seed(bench_on, blocks, threads, other):
    def racy(seed):
        body = f"out[i] = out[i ^ {other}] + 1;"
        return outcome(bench_on(Emulator(seed)), body, blocks=blocks, threads=threads)[0]

    outcomes = [racy(seed) for seed in range(10)]
    assert set(outcomes) == {0, 1}
    assert outcomes == [racy(seed) for seed in range(10)]


def test_a_missing_fence_shows_under_some_seed(bench_on):
    def copied(bench):
        source, target, other = bench.allocate(4), bench.allocate(4), bench.device.stream()
        other.zero(source, 4)
        bench.stream.copy(target, source, 4)
        return bench.get(target, 1, INT32).item()

    assert {copied(bench_on(Emulator(seed))) for seed in range(10)} == {0, -1}


def test_pinned_memory_is_read_late_and_pageable_memory_at_once(bench):
    (pinned, _), pageable, address = bench.pinned(np.int32([1])), np.int32([1]), bench.allocate(8)
    bench.stream.upload(address, pinned.ctypes.data, 4)
    bench.stream.upload(address + 4, pageable.ctypes.data, 4)
    pinned[0] = pageable[0] = 2
    assert bench.get(address, 2, INT32).tolist() == [2, 1]


@pytest.mark.parametrize("user", ["kernel", "copy"])
@pytest.mark.parametrize("release", ["free", "unmap"])
def test_giving_back_memory_that_queued_work_needs_fails_that_work(bench, user, release):
    device = bench.device
    address = device.allocate(256) if release == "free" else device.reserve(device.granule)
    if release == "unmap":
        device.map(address, device.granule)
    if user == "kernel":
        bench.program(launch(bench, "out[i] = 1;", address)).launch(bench.stream, bench.registers())
    else:
        bench.stream.zero(address, 256)
    device.free(address) if release == "free" else device.unmap(address, device.granule)
    bench.allocate(256)
    with pytest.raises(DeviceError, match="mapped"):
        bench.stream.wait()


def test_unpinning_under_a_queued_copy_fails_it(bench):
    host = np.zeros(4, INT32)
    bench.stream.upload(bench.allocate(16), bench.device.pin(host.ctypes.data, 16), 16)
    bench.device.unpin(host.ctypes.data)
    with pytest.raises(DeviceError, match="upload"):
        bench.stream.wait()


def test_memory_calls_that_the_driver_would_refuse_are_refused(bench):
    device, granule = bench.device, bench.device.granule
    base, small, (host, _) = device.reserve(4 * granule), bench.allocate(10), bench.pinned(np.zeros(8))
    device.map(base, 2 * granule)
    for call, *arguments in [
        (device.allocate, 0),
        (device.free, small + 1),
        (device.reserve, granule + 1),
        (device.map, base + granule, granule),
        (device.map, base + 3 * granule, 2 * granule),
        (device.map, base + 2 * granule, 4096),
        (device.unmap, base, granule),
        (device.unreserve, base, 4 * granule),
        (device.pin, host.ctypes.data + 8, 8),
        (device.unpin, small),
        (device.borrow_stream, 12345),
        (bench.stream.zero, small, 11),
        (bench.stream.zero, base + 2 * granule - 1, 2),
    ]:
        with pytest.raises(DeviceError):
            call(*arguments)


def test_capacity_bounds_allocations_and_mappings_together():
    device = Emulator(capacity=3 << 20)
    address, base = device.allocate(2 << 20), device.reserve(1 << 30)
    with pytest.raises(OutOfMemoryError, match="1048576 of 3145728 are free"):
        device.map(base, device.granule)
    device.free(address)
    device.map(base, device.granule)
    assert device.memory_info() == (1 << 20, 3 << 20)


def test_it_can_play_an_older_device(bench_on):
    bench = bench_on(Emulator(traits=Traits(75, 40, 64 << 10), vmm=False))
    assert outcome(bench, "out[i] = __CUDA_ARCH__;") == [750] * 64
    assert bench.device.granule is None
    with pytest.raises(DeviceError, match="virtual memory"):
        bench.device.reserve(2 << 20)
    with pytest.raises(DeviceError, match="shared memory"):
        outcome(bench, "", shared_bytes=65 << 10)


def test_the_chosen_call_fails_and_all_are_counted(bench):
    device, program = bench.device, bench.program()
    device.fail("allocate", 2)
    device.fail("capture")
    device.fail("graph_launch", error=OutOfMemoryError("staged"))
    bench.allocate(1)
    with pytest.raises(OutOfMemoryError):
        bench.allocate(10)
    bench.allocate(100)
    with pytest.raises(CaptureError):
        program.capture(bench.registers())
    with pytest.raises(OutOfMemoryError, match="staged"):
        program.capture(bench.registers()).launch(bench.stream, bench.registers())
    assert [device.calls[name] for name in ("allocate", "capture", "graph_launch", "free")] == [3, 2, 1, 0]
    assert device.memory_info() == ((8 << 30) - 101, 8 << 30)
    with pytest.raises(OptionError, match="graph_launch"):
        device.fail("launch")


def test_what_is_closed_cannot_be_used(bench):
    stream, event, program = bench.device.stream(), bench.device.event(), bench.program()
    graph, registers = program.capture(bench.registers()), bench.registers()
    for thing, use in [
        (stream, stream.wait),
        (event, lambda: bench.stream.record(event)),
        (graph, lambda: graph.launch(bench.stream, registers)),
        (program, lambda: program.launch(bench.stream, registers)),
    ]:
        thing.close()
        with pytest.raises(DeviceError, match="closed"):
            use()


def test_gemms_that_cublaslt_would_refuse_are_refused(bench):
    a, out, workspace = (bench.at(bench.allocate(512)) for _ in range(3))
    step = Gemm(FLOAT32, 1, 4, 3, 2, Matrix(a, 2), Matrix(a, 3), Matrix(out, 3), workspace, 512)
    bench.run(step)
    for changes, message in [
        ({"a": Matrix(a, 1)}, "leading dimension is 1, where at least 2"),
        ({"a": Matrix(a, 2, transposed=True)}, "leading dimension is 2, where at least 4"),
        ({"out": Matrix(a, 3)}, "overlaps"),
        ({"out": Matrix(out, 4, transposed=True)}, "transposed"),
        ({"batch": 2}, "shares one output"),
        ({"m": 0}, "shape"),
        ({"m": 100}, "not all allocated"),
        ({"dtype": INT32}, "not a float"),
        ({"workspace": dataclasses.replace(workspace, offset=16)}, "aligned"),
    ]:
        with pytest.raises(DeviceError, match=message):
            bench.run(dataclasses.replace(step, **changes))


def test_convolutions_that_cudnn_would_refuse_are_refused_and_others_ruin_their_workspace(bench):
    x, out, workspace = bench.at(bench.allocate(512)), bench.at(bench.allocate(512)), bench.put(np.zeros(4, FLOAT32))
    shape, geometry = (1, 2, 3, 3), ((0, 0), (0, 0), (1, 1), (1, 1))
    step = Convolution(FLOAT32, x, shape, x, (2, 2, 1, 1), out, shape, *geometry, bench.at(workspace), 16)
    bench.run(step)
    assert np.isnan(bench.get(workspace, 4, FLOAT32)).all()
    for changes, message in [
        ({"strides": (2, 1)}, r"not \[1, 2, 2, 3\]"),
        ({"w_shape": (3, 1, 1, 1)}, "groups"),
        ({"pads_before": (-1, 0)}, "negative"),
        ({"x": dataclasses.replace(x, offset=4)}, "aligned"),
    ]:
        with pytest.raises(DeviceError, match=message):
            bench.run(dataclasses.replace(step, **changes))


def test_a_missing_compiler_is_named(bench, monkeypatch, tmp_path):
    monkeypatch.setenv("CXX", str(tmp_path / "absent"))
    with pytest.raises(DeviceError, match=r"needs a C\+\+ compiler.*absent.*\$CXX"):
        bench.device.load([bench.kernel("", "")])
