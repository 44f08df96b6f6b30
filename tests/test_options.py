import pytest

import cudaep
from cudaep.options import Options
from tests.models import model


@pytest.mark.parametrize(
    ("limit", "nbytes"),
    [
        *[(4096, 4096), (8e9, 8 * 10**9), ("4096", 4096), ("512B", 512), ("8GiB", 8 << 30), ("8GB", 8 * 10**9)],
        *[("8g", 8 << 30), (" 1.5 MiB ", 3 << 19), ("2kb", 2000), ("50%", 500), ("100%", 1000), (None, None)],
        *[("12,582,912 bytes", 12 << 20), ("12,582,912", 12 << 20), ("1,024.0 MiB", 1 << 30)],
    ],
)
def test_spellings_of_a_memory_limit(limit, nbytes):
    assert Options.of({"memory_limit": limit}).limit_bytes(1000) == nbytes


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *[("memory_limit", value) for value in (0, -1, 0.5, True, float("nan"), "", "101%", "0%", "8 gigs", [1])],
        *[("memory_limit", value) for value in ("1,5G", "1,500 MiB", "1.024,5 MiB", "0,500")],
        *[("capture", True), ("capture", "on"), ("allocator", "pool"), ("allow_tf32", "no"), ("data_folder", 3)],
        *[("device", 0), ("device", "cpu"), ("device", "cuda:-1")],
    ],
)
def test_a_value_that_is_not_accepted(name, value):
    with pytest.raises(cudaep.OptionError, match=f"{name}=.* is not accepted: use"):
        cudaep.run(model("(float x) => (y) { y = Neg(x) }"), {"x": 1}, **{name: value})


def test_a_misspelt_option():
    with pytest.raises(cudaep.OptionError, match="Did you mean 'memory_limit'"):
        cudaep.Session("model.onnx", memory_limt=1)
