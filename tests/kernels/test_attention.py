import contextlib
import dataclasses

import numpy as np
import pytest

from cudaep.device import open_device
from cudaep.device.emulator.device import Emulator
from cudaep.dtypes import BFLOAT16, FLOAT16, FLOAT32, FLOAT64
from cudaep.ir.values import AttentionRules
from cudaep.kernels.attention import attention, supports
from cudaep.kernels.attention_problem import Problem, Strided
from cudaep.kernels.nvrtc import compile_kernels
from cudaep.plan.sizes import Trace, hint
from cudaep.plan.steps import Address, Given, Scratch, buffers_of
from cudaep.plan.traits import Traits

H100 = Traits(90, 132, 232448)
T4 = Traits(75, 40, 65536)
TOLERANCE = {FLOAT16: 2e-3, BFLOAT16: 1.5e-2, FLOAT32: 3e-6}
VARIANTS = ["small", "large", "split"]
LOWEST = np.finfo(np.float32).min


@dataclasses.dataclass
class Runner:
    device: object

    def __call__(self, q, k, v, mask=None, *, scale=0.2, zero_nan_rows=False, tf32=False, aligned=False):
        """Each tensor is stored position-major with NaN around its rows, and the mask one element off alignment."""
        device, dtype = self.device, q.dtype
        (batch, heads, queries, head_size), (keys, value_size) = q.shape, v.shape[2:]
        if not supports(dtype, head_size, value_size, device.traits):
            pytest.skip(f"sm_{device.traits.arch} has no such kernel")
        with contextlib.ExitStack() as stack:
            stream = stack.enter_context(contextlib.closing(device.stream()))

            def place(whole, view, shape):
                base = device.allocate(whole.nbytes)
                stack.callback(device.free, base)
                stream.upload(base, whole.ctypes.data, whole.nbytes)
                stream.wait()
                strides = tuple(stride // whole.itemsize for stride in np.broadcast_to(view, shape).strides)
                return base, Strided(Address(Given("memory"), base + view.ctypes.data - whole.ctypes.data), strides)

            def rows(array):
                b, h, n, size = array.shape
                whole = np.full((b, n + 1, h, size + 8), np.nan, dtype)
                view = whole[:, :n, :, :size].transpose(0, 2, 1, 3)
                view[...] = array
                base, placed = place(whole, view, (batch, heads, n, size))
                return Strided(placed.address, placed.strides[:3]), base, whole, view

            placed_mask = None
            if mask is not None:
                whole = np.full((*mask.shape[:-1], mask.shape[-1] // 8 * 8 + 8), np.nan, mask.dtype)
                view = whole[..., 1 - aligned :][..., : mask.shape[-1]]
                view[...] = mask
                placed_mask = place(whole, view, (batch, heads, queries, keys))[1]
            out, base, whole, result = rows(np.full((batch, heads, queries, value_size), 77, dtype))
            rules = AttentionRules(scale, zero_nan_rows=zero_nan_rows)
            tensors = rows(q)[0], rows(k)[0], rows(v)[0], out
            problem = Problem(
                dtype, rules, batch, heads, 1, queries, keys, head_size, value_size, *tensors, 0, placed_mask
            )
            arrivals = np.zeros(device.traits.multiprocessors, np.int32)
            launches = attention(
                dataclasses.replace(problem, tf32=tf32, wide_mask=mask is not None and mask.dtype != dtype),
                device.traits,
                lambda: place(arrivals, arrivals, arrivals.shape)[1].address,
            )
            scratch = {buffer for launch in launches for buffer in buffers_of(launch) if isinstance(buffer, Scratch)}
            homes = {
                buffer: place(room := np.full(buffer.nbytes, 255, np.uint8), room, room.shape)[0] for buffer in scratch
            }
            values = []

            def register(operand):
                values.append(
                    homes.get(operand.buffer, 0) + operand.offset if isinstance(operand, Address) else operand
                )
                return len(values) - 1

            program = stack.enter_context(contextlib.closing(device.program(launches, register)))
            program.launch(stream, np.array(values, np.int64))
            stream.download(whole.ctypes.data, base, whole.nbytes)
            stream.wait()
        assert np.isnan(whole[:, -1]).all() and np.isnan(whole[..., -8:]).all(), "it wrote outside the output"
        return result.astype(np.float64)

    def check(self, q, *others, tf32=False, aligned=False, **options):
        tolerance = TOLERANCE[FLOAT16 if tf32 else q.dtype]
        result = self(q, *others, tf32=tf32, aligned=aligned, **options)
        np.testing.assert_allclose(result, reference(q, *others, **options), rtol=tolerance, atol=tolerance)


def choose(monkeypatch, variant):
    monkeypatch.setattr("cudaep.kernels.attention.FEW_QUERIES", 10**6 if variant == "split" else 0)
    monkeypatch.setattr("cudaep.kernels.attention.LARGE_FROM", 0 if variant == "large" else 10**6)
    monkeypatch.setattr("cudaep.kernels.attention.SHORT_QUERIES", 0 if variant == "large" else 10**6)


@pytest.fixture(params=VARIANTS)
def run(request, device, monkeypatch):
    choose(monkeypatch, request.param)
    return Runner(open_device(device))


def reference(q, k, v, mask=None, *, scale=0.2, zero_nan_rows=False):
    q, k, v = (array.astype(np.float64) for array in (q, k, v))
    with np.errstate(invalid="ignore"):
        scores = scale * (q @ k.swapaxes(2, 3)) + (0 if mask is None else mask.astype(np.float64))
        weights = np.exp(scores - scores.max(-1, keepdims=True))
        weights /= weights.sum(-1, keepdims=True)
        return (np.where(np.isnan(weights), 0, weights) if zero_nan_rows else weights) @ v


def draw(dtype, *shape):
    return np.random.default_rng(shape).standard_normal(shape).astype(dtype)


def inputs(dtype, queries, keys, head_size=None, value_size=None, batch=1, heads=1):
    usual = 128 // dtype.itemsize  # so that large problems of narrow floats take Hopper's products
    head_size, value_size = head_size or usual, value_size or usual
    q, k = np.split(draw(dtype, batch, heads, queries + keys, head_size), [queries], axis=2)
    return q, k, draw(dtype, batch, heads, keys, value_size)


@pytest.mark.parametrize("dtype", [FLOAT16, BFLOAT16, FLOAT32], ids=str)
def test_any_lengths(run, dtype):
    for queries, keys in [(1, 1), (16, 64), (17, 15), (131, 33), (5, 197), (3, 400)]:
        run.check(*inputs(dtype, queries, keys))


@pytest.mark.parametrize(
    ("dtype", "head_size", "value_size"),
    [
        (FLOAT16, 8, 24),
        (FLOAT16, 40, 40),
        (FLOAT16, 80, 80),
        (FLOAT16, 128, 128),
        (BFLOAT16, 256, 256),
        (BFLOAT16, 128, 80),
        (FLOAT32, 48, 48),
        (FLOAT32, 64, 64),
        (FLOAT32, 256, 40),
    ],
    ids=str,
)
def test_head_sizes(run, dtype, head_size, value_size):
    run.check(*inputs(dtype, 19, 150, head_size, value_size), scale=head_size**-0.5)


def test_batches_and_heads_may_share_keys_and_values(run):
    q, k, v = inputs(FLOAT16, 20, 21, batch=2, heads=3)
    run.check(q, k, v)
    run.check(q, k[:, :1], v[:1])


@pytest.mark.parametrize("shape", [(2, 1, 1, 275), (1, 2, 19, 275), (2, 2, 19, 1)], ids=str)
def test_masks_broadcast(run, shape):
    run.check(*inputs(FLOAT16, 19, 275, batch=2, heads=2), draw(FLOAT16, *shape))


@pytest.mark.parametrize(
    ("dtype", "size", "mask_dtype"), [(FLOAT16, 64, FLOAT16), (BFLOAT16, 128, FLOAT32), (FLOAT32, 32, FLOAT32)], ids=str
)
def test_masks_with_aligned_rows(run, dtype, size, mask_dtype):
    for queries, keys in [(19, 275), (131, 33)]:
        run.check(*inputs(dtype, queries, keys, size, size, heads=2), draw(mask_dtype, 2, queries, keys), aligned=True)


@pytest.mark.parametrize("scale", [-0.3, 0.0])
def test_scale_need_not_be_positive(run, scale):
    run.check(*inputs(FLOAT16, 7, 70), scale=scale)


def test_tf32_rounds_to_nearest(run):
    q, k, v = inputs(FLOAT32, 18, 70)
    run.check(q, k, v, tf32=True)
    v = np.full_like(v, 1 + 0.75 * 2**-10)
    np.testing.assert_allclose(run(0 * q, k, v, tf32=True), 1 + 2**-10, rtol=1e-6)


def test_float32_does_not_drift_over_many_keys(run):
    q, k, v = inputs(FLOAT32, 2, 2048)
    np.testing.assert_allclose(run(q, k, v + 10), reference(q, k, v + 10), rtol=2e-6)


def test_huge_scores_pick_one_key(run):
    q, k, v = inputs(FLOAT16, 9, 70)
    run.check(q * 8000, k * 8000, v)


@pytest.mark.parametrize("zero_nan_rows", [False, True])
@pytest.mark.parametrize("dtype", [FLOAT16, FLOAT32], ids=str)
def test_rows_that_are_masked_or_not_finite(run, dtype, zero_nan_rows):
    q, k, v = inputs(dtype, 27, 170, heads=2)
    mask = np.zeros((1, 1, 27, 170), dtype)
    mask[..., 0, :] = -np.inf
    mask[..., 1, :165] = -np.inf
    mask[..., 2, 3:] = -np.inf
    mask[..., 11, 100] = np.inf
    mask[..., 26, 5] = np.nan
    q[..., 17, 3] = np.nan
    v[0, 1, 50, 9] = np.nan
    run.check(q, k, v, mask, zero_nan_rows=zero_nan_rows)


def test_the_lowest_finite_mask_stays_additive(run):
    q, k, v = inputs(FLOAT32, 5, 150, batch=3)
    mask = np.full((3, 1, 1, 150), LOWEST)
    mask[1, ..., 140:] = 0
    mask[2, ..., :140] = -np.inf
    result = run(q, k, v, mask)
    np.testing.assert_allclose(result[0, 0, 0], v[0, 0].mean(0), atol=1e-6)
    np.testing.assert_allclose(result, reference(q, k, v, mask), atol=3e-6)


def test_split_products_keep_infinities(run):
    q, k, v = inputs(FLOAT32, 5, 70)
    q[..., 0] = 1.2345
    k[..., 7, 0] = -np.inf
    run.check(q, k, v)
    k[..., 7, 0] = 1
    v[..., 9, 4] = np.inf
    run.check(q, k, v)
    k[..., 1], q[..., 2, 1] = -1.2345, np.inf  # all of that row's scores are -inf
    run.check(q, k, v, zero_nan_rows=True)


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("size", [64, 256])
def test_the_largest_heads_fit_turing(size, variant, monkeypatch):
    choose(monkeypatch, variant)
    Runner(Emulator(traits=T4)).check(*inputs(FLOAT16, 35, 150, size, size), draw(FLOAT16, 150), scale=0.1)


def test_what_is_supported():
    assert supports(FLOAT32, 256, 256, H100) and supports(FLOAT16, 256, 256, T4)
    assert not supports(BFLOAT16, 64, 64, T4) and not supports(FLOAT64, 64, 64, H100)
    assert not supports(FLOAT16, 20, 64, H100) and not supports(FLOAT16, 64, 264, H100)


def symbolic_launches(traits, dtype, batch, length):
    trace = Trace()
    batch, length = trace.symbol("batch", batch), trace.symbol("length", length)
    rows = Strided(Address(Given("x")), (length * 768, 64, 768))
    mask = Strided(rows.address, (length, 0, 0, 1))
    rules = AttentionRules(0.125, zero_nan_rows=True)
    problem = Problem(dtype, rules, batch, 12, 1, length, length, 64, 64, rows, rows, rows, rows, 0, mask)
    return trace, attention(problem, traits, lambda: rows.address)


@pytest.mark.parametrize(("batch", "length", "chosen"), [(1, 16, 0), (64, 16, 1), (1, 128, 2)])
def test_one_plan_serves_all_sizes(batch, length, chosen):
    trace, launches = symbolic_launches(H100, FLOAT16, batch, length)
    assert not trace.guards
    kernels = list(dict.fromkeys(launch.kernel for launch in launches))
    assert [kernels.index(launch.kernel) for launch in launches if hint(launch.blocks)] == [chosen]


@pytest.mark.parametrize(
    ("arch", "dtype"),
    [(75, FLOAT16), (80, FLOAT32), (89, BFLOAT16), (90, FLOAT32), (90, BFLOAT16), (120, FLOAT16)],
    ids=str,
)
def test_compiles_for_every_architecture(arch, dtype):
    _, launches = symbolic_launches(H100 if arch == 90 else dataclasses.replace(T4, arch=arch), dtype, 1, 1)
    assert all(compile_kernels([launch.kernel for launch in launches], arch)[0])
