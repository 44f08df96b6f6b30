"""The kernels for images and sounds compile for old and new GPUs. No driver is needed."""

import pytest

from cudaep.kernels.nvrtc import compile_kernels
from tests.kernels.test_architectures import generated

FAMILIES = {
    "convolve": ("float[N, 64, L] x, float[32, 64, 7] w", "y = Conv(x, w)"),
    "convolve_image": ("float16[N, 3, H, W] x, float16[64, 3, 7, 7] w", "y = Conv(x, w)"),
    "convolve_narrow": ("bfloat16[N, 8, H, W] x, bfloat16[8, 1, 3, 3] w", "y = Conv<group=8>(x, w)"),
    "window_planes": ("float16[N, 8, H, 16] x, float16[8, 1, 3, 3] w", "y = Conv<group=8, pads=[1, 1, 1, 1]>(x, w)"),
    "resize": ("float16[N, 3, H, W] x", 'n = Constant<value_ints=[9, 99]>() y = Resize<axes=[2, 3]>(x, , , n)'),
    "moments": ("float16[N, 8, L] x, float16[8, 8, 1] w, float16[8] s",
                "c = Conv(x, w) y = InstanceNormalization(c, s, s)"),
    "interpolate": ("float16[N, 3, H, W] x, float[N, 4, 4, 2] g", 'y = GridSample<padding_mode="reflection">(x, g)'),
    "pool_regions": ("float[N, 4, H, W] x, float[R, 4] r, int64[R] i", "y = RoiAlign(x, r, i)"),
    "recur": ("double[T, 1, 4] x, double[1, 12, 4] w, float16[T, 9, 4] h, float16[1, 16, 4] v",
              "d = GRU(x, w, w) e = LSTM(h, v, v) n = CastLike(d, e) y = Concat<axis=2>(n, e)"),
    "fourier": ("float[N, 2048, 1] x", "y = DFT(x)"),
    "start_stream": ("float[N] x", "y = RandomNormalLike(x)"),
}  # fmt: skip


@pytest.mark.parametrize("arch", [75, 89, 90])
def test_every_family_compiles(arch):
    steps = [step for inputs, body in FAMILIES.values() for step in generated(inputs, body, arch)]
    kernels = [step.kernel for step in steps if hasattr(step, "kernel")]
    assert {kernel.name for kernel in kernels} >= FAMILIES.keys() - {"convolve_image" * (arch < 80)}
    assert all(cubin.startswith(b"\x7fELF") for cubin in compile_kernels(kernels, arch)[0])


def test_patches_compile_for_hopper():
    steps = generated("float[64, 32, 64, 64] x, float[32, 32, 3, 3] w", "y = Conv(x, w)", 90, 227)
    (kernel,) = [step.kernel for step in steps if step.kernel.name == "convolve_patches"]
    assert compile_kernels([kernel], 90)[0][0].startswith(b"\x7fELF")
