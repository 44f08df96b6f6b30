"""Wherever the weights live, the answer has the resident run's bits."""

import dataclasses
import os

import numpy as np
import onnx
import pytest

import cudaep
from cudaep.device import open_device
from cudaep.graph.files import File
from cudaep.memory.governor import Tier, governor_for
from cudaep.plan.steps import Track, Wait
from cudaep.residency import binding, paging, policy, ring, workspace
from cudaep.residency.placement import Place, Placement
from cudaep.residency.stopwatch import Stopwatch
from cudaep.schedule import products
from tests.generation.decoders import decoder
from tests.kernels.test_product import n_bits, quantized
from tests.models import draw, model
from tests.residency.paged import MIB, at_random, everywhere, ids, layers, least_limit, named_limit, resident

LAYERS = layers()
WIDE = layers((256,) * 9)  # 2 MiB of products, and a table of 0.5 MiB
MIXED = (Place.KEEP, Place.STREAM, Place.DISK)


def assert_same_bits(graph, feeds, **options):
    """Launched, captured and replayed."""
    expected = resident(graph, *feeds)
    with cudaep.Session(graph, **options) as session:
        for _ in range(3):
            for feed, wanted in zip(feeds, expected, strict=True):
                assert session.run(feed)["y"].tobytes() == wanted.tobytes()
        return session.metrics()


def overlapping_runs(device, feeds, placement):
    """Each is queued while the one before may still be running."""
    stream = device.stream()
    on_device = [cudaep.DeviceArray.from_numpy(feed["ids"]) for feed in feeds]
    with cudaep.Session(LAYERS, placement=placement) as session:
        outputs = [session.run({"ids": each}, stream=stream.handle)["y"] for each in on_device]
        session.synchronize()
    return [output.numpy() for output in outputs]


def survives(seed, emulator, feeds, expected, places=MIXED[:2]):
    try:
        found = overlapping_runs(emulator(seed=seed), feeds, at_random(seed, (*places, Place.STREAM)))
    except cudaep.DeviceError:  # a copy outlived its memory
        return False
    return all(each.tobytes() == wanted.tobytes() for each, wanted in zip(found, expected, strict=True))


@pytest.mark.parametrize(("places", "seeds"), [(MIXED[:2], 200), (MIXED, 40)])
def test_any_interleaving_of_the_streams_gives_the_same_bits(places, seeds, emulator):
    emulator()
    feeds = [ids(3, seed) for seed in range(3)]
    expected = resident(LAYERS, *feeds)
    assert [seed for seed in range(seeds) if not survives(seed, emulator, feeds, expected, places)] == []


def test_weights_that_arrive_in_parts_survive_any_interleaving(emulator, monkeypatch):
    monkeypatch.setattr(ring, "LEAST_PART_BYTES", 256)
    emulator()
    feeds = [ids(3, seed) for seed in range(3)]
    expected = resident(LAYERS, *feeds)
    demands = []
    cudaep.Session(LAYERS, placement=lambda demand: demands.append(demand) or everywhere(Place.KEEP)(demand)).close()
    streamed = [use for use in demands[0].runs[0] if not use.looked_up]
    assert any(len(visit.parts) > 1 for visit in ring.visits_in(streamed, 16_384))
    for seed in range(30):
        found = overlapping_runs(emulator(seed=seed), feeds, everywhere(Place.STREAM, 16_384 + 512 * (seed % 8)))
        assert all(map(np.array_equal, found, expected))


def test_few_runs_read_the_clock_and_all_are_counted(emulator, monkeypatch):
    emulator()
    timed = []
    times_next = Stopwatch.times_next
    monkeypatch.setattr(Stopwatch, "times_next", lambda *a, **k: timed.append(times_next(*a, **k)) or timed[-1])
    with cudaep.Session(LAYERS, placement=everywhere(Place.STREAM)) as session:
        waits = [(session.run(ids(1)), session.metrics().weight_wait_microseconds)[1] for _ in range(48)]
    assert [run for run, is_timed in enumerate(timed, 1) if is_timed] == [1, 2, 4, 8, 16, 32, 48]
    assert waits == sorted(waits) and len(set(waits)) == 7


@pytest.mark.parametrize("fence", ["fork", "freed", "arrived"])
def test_without_any_one_kind_of_fence_some_interleaving_goes_wrong(fence, emulator, monkeypatch):
    def without(*arguments):
        (segment,) = paging.page(*arguments)
        waits = [command for command in segment.commands if isinstance(command, Wait)]
        copying = [wait for wait in waits if wait.track is Track.COPY]
        dropped = {"fork": copying[:1], "freed": copying[1:], "arrived": set(waits) - set(copying)}[fence]
        kept = [command for command in segment.commands if not (isinstance(command, Wait) and command in dropped)]
        return [dataclasses.replace(segment, commands=kept)]

    emulator()
    feeds = [ids(3, seed) for seed in range(3)]
    expected = resident(LAYERS, *feeds)
    monkeypatch.setattr(binding, "page", without)
    assert not all(survives(seed, emulator, feeds, expected) for seed in range(60))


@pytest.mark.parametrize("seed", range(6))
def test_runs_that_overlap_share_the_ring(seed, device):
    feeds = [ids(count, seed) for count in (3, 3, 40, 3, 40, 3, 40)]
    found = overlapping_runs(open_device(device), feeds, at_random(seed, MIXED[: 2 + seed % 2]))
    assert [each.tobytes() for each in found] == [each.tobytes() for each in resident(LAYERS, *feeds)]


def convolutions():
    body = "a = Conv<pads=[1, 1, 1, 1]>(x, w0, b0) r = Relu(a) c = Conv(r, w1) m = Mul(c, gains) y = Conv(m, w2)"
    shapes = {"w0": (8, 3, 3, 3), "b0": (8,), "w1": (16, 8, 1, 1), "gains": (16, 6, 6), "w2": (8, 16, 3, 3)}
    graph = model(f"(float[N, 3, 6, 6] x) => (y) {{ {body} }}", **{name: draw(*s) for name, s in shapes.items()})
    return graph, [{"x": draw(count, 3, 6, 6)} for count in (1, 3)]


def four_bits(features=40):
    first, weights = n_bits("h", 64, 64, quantized(64, 64, np.float16, zeros="packed")[0])
    second, more = n_bits("y", 64, features, quantized(64, features, np.float16, zeros="packed", seed=1)[0], x="h")
    graph = model(f"(float16[N, 64] x) => (y) {{ {first} {second} }}", **weights, **more)
    return graph, [{"x": draw(count, 64, dtype=np.float16)} for count in (1, 9, 140)]


def tied():
    body = "e = Gather(table, ids) p = MatMul(e, w) h = Tanh(p) t = Transpose(table) s = MatMul(h, t) y = Add(s, b)"
    graph = model(f"(int64[N] ids) => (y) {{ {body} }}", table=draw(700, 32), w=draw(32, 32), b=draw(700))
    return graph, [ids(1), ids(20), ids(300)]


@pytest.mark.parametrize("place", [Place.STREAM, Place.DISK])
@pytest.mark.parametrize("case", [convolutions, four_bits, tied, lambda: (LAYERS, [ids(1), ids(300)])])
def test_every_kind_of_weight_streams_through_the_least_ring(case, place):
    graph, feeds = case()
    metrics = assert_same_bits(graph, feeds, placement=everywhere(place))
    assert metrics.resident_bytes == 0
    assert metrics.replays == (2 * len(feeds) if place is Place.STREAM else 0)
    assert metrics.link_bytes_per_second > 0 and metrics.weight_wait_microseconds > 0


@pytest.mark.parametrize("place", [Place.KEEP, Place.STREAM, Place.DISK])
@pytest.mark.parametrize(("case", "part_bytes"), [(tied, 32 << 10), (lambda: four_bits(700), 8 << 10)])
def test_a_very_large_weight_is_read_in_parts_and_held_once(case, part_bytes, place, monkeypatch):
    graph, feeds = case()
    with cudaep.Session(graph) as session:
        whole, nbytes = [session.run(feed)["y"] for feed in feeds], session.metrics().resident_bytes
    monkeypatch.setattr(products, "PART_BYTES", part_bytes)
    for found, wanted in zip(resident(graph, *feeds), whole, strict=True):
        np.testing.assert_allclose(found, wanted, rtol=2e-3, atol=2e-3)
    metrics = assert_same_bits(graph, feeds, placement=everywhere(place))
    assert metrics.resident_bytes + metrics.streamed_bytes + metrics.disk_bytes == nbytes
    if place is Place.STREAM:
        assert metrics.ring_bytes < 0.8 * nbytes


@pytest.mark.parametrize("allocator", ["vmm", "plain"])
def test_the_limit_that_a_refusal_names_works_and_no_smaller_one(allocator):
    graph = layers((512,) * 7)
    least = least_limit(graph, allocator=allocator)
    with pytest.raises(cudaep.OutOfMemoryError, match=f"{least:,} bytes"):
        cudaep.Session(graph, memory_limit=least - 1, allocator=allocator)
    metrics = assert_same_bits(graph, [ids(2)], memory_limit=least, allocator=allocator)
    assert metrics.peak_device_bytes <= least < 5 * MIB
    assert metrics.mapped_bytes == 500 * 512 * 4


def test_a_refusal_comes_before_any_loading(emulator):
    device = emulator()
    least_limit(WIDE)
    assert device.calls["map"] == device.calls["upload"] == device.calls["program_launch"] == 0


def test_more_memory_keeps_more_and_a_steady_run_is_one_launch(emulator, monkeypatch):
    monkeypatch.setattr(workspace, "PATIENCE", 2)
    device, kept = emulator(), []
    (expected,) = resident(WIDE, ids(2))
    for limit in range(least_limit(WIDE, allocator="plain"), 3 * MIB, 400_000):
        with cudaep.Session(WIDE, memory_limit=limit, allocator="plain") as session:
            session.warm_up(ids(2))
            before, earlier = device.calls.copy(), session.metrics()
            for _ in range(5):
                assert np.array_equal(session.run(ids(2))["y"], expected)
            calls = device.calls - before
            del calls["memory_info"]  # whether the weights could have more room
            assert calls == {"graph_launch": 5, "stream_wait": 5}
            metrics = session.metrics()
        assert metrics.peak_device_bytes <= limit and metrics.overhead_bytes == 0
        assert metrics.htod_bytes - earlier.htod_bytes == 5 * (metrics.streamed_bytes + 16)
        kept.append(metrics.byte_hit_rate)
    assert kept == sorted(kept) and kept[0] == 0 and kept[-1] == 1 and len(set(kept)) > 3


@pytest.mark.parametrize("allocator", ["vmm", "plain"])
@pytest.mark.parametrize("host_limit", [None, 0])
def test_weights_give_way_to_a_large_batch_and_come_back(allocator, host_limit, monkeypatch):
    monkeypatch.setattr(workspace, "PATIENCE", 4)
    graph = model(
        "(float[N, 512] x) => (y) { a = MatMul(x, w0) b = Tanh(a) c = MatMul(b, w1) d = Tanh(c) e = MatMul(d, w2)"
        " f = Tanh(e) g = MatMul(f, w3) h = Tanh(g) i = MatMul(h, w4) j = Tanh(i) y = MatMul(j, w5) }",
        **{f"w{i}": (draw(512, 512, seed=i) / 22).astype(np.float64) for i in range(6)},
    )
    graph.graph.input[0].type.tensor_type.elem_type = onnx.TensorProto.DOUBLE
    small, large = ({"x": draw(count, 512, dtype=np.float64)} for count in (2, 300))
    with cudaep.Session(graph, allocator=allocator) as session:
        expected = {2: session.run(small)["y"]}
        limit = session.metrics().peak_device_bytes
        expected[300] = session.run(large)["y"]
    with cudaep.Session(graph, memory_limit=limit, allocator=allocator, host_memory_limit=host_limit) as session:

        def after(*feeds):
            for feed in feeds:
                assert session.run(feed)["y"].tobytes() == expected[len(feed["x"])].tobytes()
            return session.metrics()

        assert after(small, small).byte_hit_rate == 1
        pressed = after(large)
        assert pressed.byte_hit_rate < 1 and pressed.evicted_bytes > 0
        assert after(*[small, small, large] * 3).moves == pressed.moves == 1
        relieved = after(*[small] * 10)
        assert relieved.byte_hit_rate == 1 and relieved.invalidations > 0
        again = after(large, small)
        assert again.pinned_weight_bytes == pressed.pinned_weight_bytes and again.peak_device_bytes <= limit
        with pytest.raises(cudaep.OutOfMemoryError, match="activations") as refusal:
            session.run({"x": draw(3000, 512, dtype=np.float64)})
        assert named_limit(refusal.value) > limit and after(small, large).moves == again.moves


@pytest.mark.parametrize("call", ["pin", "download", "map", "upload", "stream_wait", "program", "program_launch"])
def test_a_failure_during_a_move_spoils_no_later_run(call, emulator):
    device = emulator()
    graph, feeds = layers((512,) * 7, np.float64), [ids(2), ids(400)]
    expected = resident(graph, *feeds)
    with cudaep.Session(graph, memory_limit=20 * MIB, weight_load="required") as session:
        session.warm_up(feeds[0])
        device.fail(call, error=cudaep.DeviceError("refused"))
        with pytest.raises(cudaep.DeviceError, match="refused"):
            session.run(feeds[1])
        for index in 0, 1, 0, 1:
            assert np.array_equal(session.run(feeds[index])["y"], expected[index])
        assert session.metrics().evicted_bytes and session.metrics().peak_device_bytes <= 20 * MIB
    assert device.used_bytes() == governor_for(device).held(Tier.DEVICE) == 0


def test_weights_past_the_host_limit_stay_on_disk(emulator):
    device, limit = emulator(), least_limit(WIDE, allocator="plain")
    (expected,) = resident(WIDE, ids(2))
    with cudaep.Session(WIDE, memory_limit=limit, allocator="plain", host_memory_limit="1MiB") as session:
        for _ in range(3):
            before = device.calls.copy()
            assert np.array_equal(session.run(ids(2))["y"], expected)
        assert not {"allocate", "map", "pin"} & (device.calls - before).keys()
        metrics, text = session.metrics(), session.explain()
    assert 0 < metrics.pinned_weight_bytes <= MIB and metrics.disk_bytes > MIB and metrics.fallbacks == 2
    assert "Not captured: weights past host_memory_limit" in text
    assert "'table': steps only look up rows" in text and "fits neither" in text


@pytest.mark.parametrize("harm", ["truncate", "overwrite", "replace", "unreadable"])
def test_a_file_that_fails_during_paging_raises(harm, tmp_path):
    path, data = tmp_path / "model.onnx", tmp_path / "weights"
    onnx.save(layers((256,) * 5), path, save_as_external_data=True, location=data.name)
    with cudaep.Session(path, placement=at_random(1, MIXED[1:])) as session:
        session.run(ids(2))
        if harm == "truncate":
            os.truncate(data, 600_000)
        elif harm == "overwrite":
            data.write_bytes(bytes(data.stat().st_size))
        elif harm == "replace":
            (tmp_path / "new").write_bytes(data.read_bytes())
            (tmp_path / "new").replace(data)
        else:
            for weight in session._engine._holder.placement.weights(Place.DISK):
                if isinstance(source := weight.pieces[0].stored.source, File):
                    source.close()
        for _ in range(2):
            with pytest.raises(cudaep.ModelError, match="weights"):
                session.run(ids(2))
        session.synchronize()


def test_a_model_that_does_not_fit_the_card_pages_and_says_so_once(emulator):
    graph, feeds = layers((512,) * 13, np.float64), [ids(2), ids(600)]
    emulator()
    expected = resident(graph, *feeds)
    emulator(capacity=20 * MIB)
    with pytest.raises(cudaep.OutOfMemoryError, match="paging=True"):
        cudaep.Session(graph, paging=False)
    with pytest.warns(RuntimeWarning, match="does not fit") as said, cudaep.Session(graph) as session:
        for feed, wanted in zip(feeds * 2, expected * 2, strict=True):
            assert np.array_equal(session.run(feed)["y"], wanted)
        assert session.metrics().moves == 1
    assert len(said) == 1


def test_run_evicts_its_kept_sessions_and_does_not_page(emulator, recwarn):
    device = emulator(capacity=24 * MIB)
    for graph in layers((512,) * 6, np.float64), layers((512,) * 7, np.float64):
        cudaep.run(graph, ids(2))
    assert device.used_bytes() == 20 * MIB and not recwarn
    cudaep.clear_sessions()


@pytest.mark.parametrize(
    ("placement", "message"),
    [
        (lambda demand: None, "must return a Placement"),
        (lambda demand: Placement({}), "no Place for 'table'"),
        (everywhere(Place.MAP), "maps 'w0'"),
        (everywhere(Place.STREAM), "raise host_memory_limit"),
        ("stream", "use a function"),
    ],
)
def test_a_policy_that_cannot_work_is_refused(placement, message):
    with pytest.raises(cudaep.OptionError, match=message):
        cudaep.Session(LAYERS, placement=placement, host_memory_limit=1000)


def test_a_later_plan_brings_its_own_weights():
    body = "s = Slice(w, start, stop) t = Slice(few, start, stop) p = MatMul(x, v) q = Add(s, t) y = Add(p, q)"
    graph = model(
        f"(float[1, 64] x, int64[1] start, int64[1] stop) => (y) {{ {body} }}",
        w=draw(9, 64), few=draw(9, 1), v=draw(64, 64),
    )  # fmt: skip
    feeds = [{"x": draw(1, 64), "start": np.array([a]), "stop": np.array([b])} for a, b in ((0, 3), (2, 3), (-4, -1))]
    assert_same_bits(graph, feeds, placement=everywhere(Place.STREAM))
    assert_same_bits(graph, feeds, placement=at_random(3, MIXED))


@pytest.mark.parametrize("form", ["grouped", "concat"])
@pytest.mark.parametrize("place", [Place.STREAM, Place.DISK])
def test_a_generator_streams_for_prompts_and_for_tokens(form, place):
    prompts = [list(range(5, 40)), [7]]
    with cudaep.Generator(decoder(form)) as generator:
        expected = generator.generate_batch(prompts, 5)
    with cudaep.Generator(decoder(form), placement=everywhere(place)) as generator:
        assert generator.generate_batch(prompts, 5) == expected
        assert generator.metrics().resident_bytes == 0


def test_weights_give_way_to_the_cache_and_come_back(monkeypatch):
    monkeypatch.setattr(workspace, "PATIENCE", 3)
    monkeypatch.setattr(policy, "SMALL_BYTES", 1 << 10)
    graph, prompts = decoder("grouped", head=128, kv=8, layers=6), [[3], [4]]
    with cudaep.Generator(graph) as generator:
        alone = list(generator.generate([3], 9))
        limit = generator.metrics().peak_device_bytes
        expected = generator.generate_batch(prompts, 4)
    least = least_limit(graph, cudaep.Generator)
    with cudaep.Generator(graph, memory_limit=least) as generator:
        assert least < limit and list(generator.generate([3], 9)) == alone
    with cudaep.Generator(graph, memory_limit=limit) as generator:
        assert generator.metrics().byte_hit_rate == 1
        assert generator.generate_batch(prompts, 4) == expected
        assert generator.metrics().evicted_bytes > 0
        generator.forget()
        assert list(generator.generate([3], 9)) == alone
        metrics = generator.metrics()
    assert metrics.byte_hit_rate == 1 and metrics.peak_device_bytes <= limit
