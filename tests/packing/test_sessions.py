"""A session with packed weights gives the bits of one without."""

import re

import numpy as np
import pytest

import cudaep
from cudaep.residency import packer
from cudaep.residency.placement import Place, Placement
from cudaep.schedule import products
from tests.generation import decoders
from tests.models import draw, model, model_for
from tests.packing.matrices import BF16, DTYPES, HOSTILE, answers, assert_same_bits, layer, matrix, tied


def calls(dtype=BF16, tokens=(1, 5, 70), width=128):
    return [{"x": draw(count, width, dtype=dtype)} for count in tokens]


@pytest.fixture
def misleading_samples(monkeypatch):
    monkeypatch.setattr(packer, "escapes_per_tile", lambda *_: 0.0)


@pytest.mark.parametrize("dtype", DTYPES)
def test_products_give_the_same_bits_from_12_bits(dtype):
    dtype = DTYPES[dtype]
    metrics = assert_same_bits(layer(dtype), calls(dtype))
    assert metrics.packed_bytes == metrics.resident_bytes
    assert 8 * dtype.itemsize / metrics.compression_ratio < 12.15


@pytest.mark.parametrize("kind", HOSTILE)
@pytest.mark.parametrize("dtype", DTYPES)
def test_hostile_weights_that_no_sample_noticed(kind, dtype, misleading_samples):
    assert assert_same_bits(layer(DTYPES[dtype], kind), calls(DTYPES[dtype], (1, 9))).packed_bytes


@pytest.mark.parametrize("kind", ["normal", "heavy tails", "infinities"])
@pytest.mark.parametrize("dtype", ["bf16", "f16"])
def test_large_weights_need_no_expansion_for_64_tokens(kind, dtype, misleading_samples, monkeypatch):
    monkeypatch.setattr("cudaep.kernels.weight_form.SMALL_WEIGHT", 0)
    feeds = calls(DTYPES[dtype], (64,), 512)
    graph = model_for("y = MatMul(x, w)", feeds[0], w=matrix(512, 208, DTYPES[dtype], kind))
    assert assert_same_bits(graph, feeds).packed_bytes
    with cudaep.Session(graph, weight_compression="always") as session:
        assert "unpack" not in session.explain()


@pytest.mark.parametrize("dtype", DTYPES)
def test_what_would_not_shrink_stays_raw(dtype):
    dtype = DTYPES[dtype]
    weight = matrix(128, 64, dtype, "any bits") if dtype == BF16 else draw(128, 64, dtype=dtype)
    with cudaep.Session(model_for("y = MatMul(x, w)", calls(dtype)[0], w=weight), weight_compression="always") as s:
        assert (s.metrics().resident_bytes, s.metrics().compression_ratio) == (weight.nbytes, 1)
        assert "Packing: none, since no matrix" in s.explain()


def test_one_float32_that_is_no_bf16_is_kept_whole():
    weight = matrix(128, 512, DTYPES["f32"])
    weight[77, 300] = 1 / 3
    feeds = {"x": np.eye(128, dtype="f4")[77:78]}
    with cudaep.Session(model_for("y = MatMul(x, w)", feeds, w=weight), weight_compression="always") as session:
        assert session.run(feeds)["y"][0, 300] == pytest.approx(1 / 3, rel=1e-6)
        assert re.search(r"Packing: 1 matrices .* 12\.\d\d bits", session.explain())


def test_the_ordinary_loader_and_overrides():
    initializers = {"up": matrix(128, 192, kind="one huge outlier", seed=9)}
    assert assert_same_bits(layer(), calls(), weight_load="off", initializers=initializers).compression_ratio > 1.3


@pytest.mark.parametrize("kind", ["normal", "sparse rows"])
@pytest.mark.parametrize("host_memory_limit", [None, 0])
def test_packed_weights_stream_from_memory_and_from_disk(kind, host_memory_limit, misleading_samples):
    graph = layer(kind=kind)
    options = {"host_memory_limit": host_memory_limit}

    def stream_all(demand):
        place = Place.DISK if host_memory_limit == 0 else Place.STREAM
        return Placement(dict.fromkeys(demand.uses, place))

    metrics = assert_same_bits(graph, calls(tokens=(1, 1, 1, 20)), placement=stream_all, **options)
    assert metrics.streamed_bytes + metrics.disk_bytes == metrics.packed_bytes > 0


@pytest.mark.parametrize("then", ["y = Identity(e)", "y = Mul(e, gains)", "y = LayerNormalization(e, gains)"])
@pytest.mark.parametrize("dtype", ["bf16", "f32"])
def test_a_table_that_is_the_head_too_is_held_once_in_parts(then, dtype, monkeypatch):
    monkeypatch.setattr(products, "PART_BYTES", 40_000 * DTYPES[dtype].itemsize)
    table = matrix(600, 128, DTYPES[dtype], "one huge outlier")
    feeds = [{"ids": np.array(ids)} for ids in ([599], [0, 255, 256, 511, 512, -1, 17, 8, 9, 300])]
    metrics = assert_same_bits(tied(table, then), feeds)
    assert 0 < metrics.packed_bytes <= metrics.resident_bytes < 1.55 * table.size


def test_a_bad_index_into_a_packed_table_is_an_error():
    with cudaep.Session(tied(matrix(600, 128)), weight_compression="always") as session:
        with pytest.raises(cudaep.InputError, match="Gather"):
            session.run({"ids": np.array([600])})
        assert session.metrics().packed_bytes


def test_other_readers_get_an_expansion():
    feeds = {"x": draw(3, 128, dtype=BF16), "z": draw(20, 40, dtype=BF16), "image": draw(1, 16, 6, 6, dtype=BF16)}
    body = """turned = Transpose(w) a = MatMul(x, turned) twice = Add(w, w) b = MatMul(z, odd)
        c = Conv(image, filters)"""
    weights = {"w": matrix(64, 128), "odd": matrix(40, 128), "filters": matrix(64, 64).reshape(64, 16, 2, 2)}
    metrics = assert_same_bits(model_for(body, feeds, 22, "a, twice, b, c", **weights), [feeds])
    assert metrics.packed_bytes == metrics.resident_bytes


def test_auto_packs_other_models_only_where_memory_is_short():
    names = [f"w{number}" for number in range(24)]
    body = " ".join(f"x{i + 1} = MatMul(x{i}, {name})" for i, name in enumerate(names))
    weights = {name: matrix(512, 512, seed=seed) * BF16.type(2) for seed, name in enumerate(names)}
    graph, feeds = model(f"(bfloat16[1, 512] x0) => (x24) {{ {body} }}", **weights), {"x0": draw(1, 512, dtype=BF16)}
    raw, roomy = answers(graph, [feeds])
    packed, short = answers(graph, [feeds], memory_limit=10 << 20, allocator="plain")
    assert raw == packed
    assert roomy.packed_bytes == short.streamed_bytes == 0 < short.packed_bytes
    assert short.peak_device_bytes <= 10 << 20


def test_auto_packs_a_decoder(monkeypatch):
    monkeypatch.setattr(packer, "LEAST_BYTES", 0)
    monkeypatch.setattr(decoders, "WIDTH", 64)
    graph = decoders.onnx.load_from_string(decoders.decoder.__wrapped__("grouped"))
    for tensor in graph.graph.initializer:
        if len(tensor.dims) == 2 and tensor.raw_data:
            tensor.raw_data = np.frombuffer(tensor.raw_data, "f4").astype(BF16).astype("f4").tobytes()
    tokens = []
    for compression in "off", "auto":
        with cudaep.Generator(graph, weight_compression=compression) as generator:
            tokens.append(list(generator.generate(decoders.prompt_of(11), max_new_tokens=4)))
            assert (generator.metrics().compression_ratio > 1) == (compression == "auto")
    assert tokens[0] == tokens[1]


@pytest.mark.parametrize("kind", ["normal", "sparse rows"])
def test_sessions_of_one_file_share_packed_weights_and_sleep(kind, misleading_samples, tmp_path):
    path, feeds = tmp_path / "model.onnx", calls(tokens=(3,))
    path.write_bytes(layer(kind=kind).SerializeToString())
    raw, _ = answers(path, feeds, weight_compression="off")
    with (
        cudaep.Session(path, weight_compression="always") as first,
        cudaep.Session(path, weight_compression="always", host_memory_limit=0) as second,
    ):
        for session in first, second, first:
            assert [array.tobytes() for array in session.run(feeds[0]).values()] == raw
            assert session.metrics().packed_bytes == session.metrics().resident_bytes
            first.sleep()
            second.sleep()


def test_a_weight_that_only_a_later_plan_reads_may_overflow_too(misleading_samples):
    graph = model(
        """(bool which, bfloat16[N, 128] x) => (y) { y = If(which) <
            then_branch = a () => (p) { p = MatMul(x, friendly) },
            else_branch = b () => (q) { q = MatMul(x, hostile) }> }""",
        friendly=matrix(128, 64),
        hostile=matrix(128, 64, kind="sparse rows"),
    )
    feeds = [{"which": np.array(which), **calls()[1]} for which in (True, False, True, False)]
    assert assert_same_bits(graph, feeds).packed_bytes > 2 * 1.5 * 128 * 64


@pytest.mark.parametrize(("dtype", "tokens", "depth"), [("f32", 40, 128), ("bf16", 2, 40)])
def test_a_kernel_of_ours_that_cannot_decode_gets_an_expansion(dtype, tokens, depth):
    feeds = calls(DTYPES[dtype], (tokens, tokens, tokens), depth)
    graph = model_for("y = MatMul(x, w)", feeds[0], w=matrix(depth, 128, DTYPES[dtype]))
    assert assert_same_bits(graph, feeds).compression_ratio > 1.3
