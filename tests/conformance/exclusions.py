"""Every node test that does not pass at ONNX's own tolerance, and why. Each still runs, and must end as it says."""

from dataclasses import dataclass

import onnx


@dataclass(frozen=True)
class Exclusion:
    """On its own: the values differ for the reason given, and only types and shapes are compared."""

    names: str  # a pattern for the whole name, without "test_"
    reason: str


@dataclass(frozen=True)
class Refused(Exclusion):
    says: str  # a pattern that the UnsupportedError must hold


@dataclass(frozen=True)
class Rounding(Exclusion):
    rtol: float = 0
    atol: float = 0


EXCLUSIONS = [
    Exclusion(
        "cast(like)?_FLOAT(16)?_to_U?INT[24](_expanded)?",
        "Out of range, the cast is undefined. cudaep wraps, and the case expects what the installed ml_dtypes does.",
    ),
    Exclusion(
        "training_dropout(_default)?(_mask)?|bernoulli.*",
        "The case expects NumPy's own random bits, where the specification leaves the generator open.",
    ),
    Rounding(
        "attention_4d(_causal)?_fp16(_expanded)?",
        "The expected values were rounded to float16 after every step, and cudaep's only at the end.",
        rtol=3e-3,
    ),
    Rounding("dft_inverse(_opset19)?", "The expected values hold rounding noise where the answer is 0.", atol=1e-6),
    Exclusion(
        "averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True",
        "onnx 1.24 counts the part of a window that hangs over the padding. ONNX Runtime and earlier releases do not.",
    ),
    Refused("(string_|strnorm|regex_full_match|equal_string).*", "Strings are not supported.", "object|string|no such"),
    Refused("ai_onnx_ml_.*", "The domain of classical machine learning is not supported.", "object|no such operator"),
    Refused(
        "(adagrad|adam|momentum|nesterov_momentum)(_multiple)?", "Optimizers are for training.", "no such operator"
    ),
    Refused("image_decoder_.*", "Image files are decoded before a model runs.", "no such operator"),
]
if onnx.defs.onnx_opset_version() < 29:
    EXCLUSIONS += [
        Exclusion(
            "maxunpool_export_with_output_shape",
            "Before 1.24, onnx counts indices in the default shape. ONNX Runtime and onnx 1.24 count in the given one.",
        ),
        Exclusion(
            "resize_downsample_scales_(linear|cubic)_align_corners",
            "Before 1.24, onnx aligns with a fractional output length. ONNX Runtime and onnx 1.24 use the whole one.",
        ),
    ]
