"""Sessions take memory from each other, and their answers keep their bits."""

import functools
import gc
import pickle
import threading
import time
from contextlib import closing

import ml_dtypes
import numpy as np
import pytest

import cudaep
from cudaep.device import open_device
from cudaep.memory import landlord
from cudaep.memory.arena import open_arena
from cudaep.memory.governor import Account, Role
from cudaep.residency import refill
from cudaep.residency.placement import Place
from cudaep.residency.workspace import Workspace
from tests import models as written
from tests.generation.decoders import decoder
from tests.residency.crowd import Saved, in_threads
from tests.residency.paged import MIB, at_random, ids, layers, named_limit
from tests.residency.test_holder import holder_on
from tests.residency.test_paging import tied

WEIGHTS = 12 * MIB


def absent(*sessions):
    return [session.metrics().absent_bytes // MIB for session in sessions]


def warmed(opened, models, **options):
    sessions = []
    for model in models:
        sessions.append(opened(model, **options))
        sessions[-1].warm_up(model.feeds[2])
    return sessions


def test_the_least_recently_used_gives_up_just_enough(opened, saved):
    a, b, c = warmed(opened, saved[:3])
    each = a.metrics().device_bytes
    saved[0].check(a)
    cudaep.set_memory_limit(2 * each + 4 * MIB)
    assert absent(a, b, c) == [0, 8, 0] and "8.0 MiB of weights are evicted" in b.explain()
    saved[1].check(b)
    assert absent(a, b, c) == [0, 0, 8]
    usage = cudaep.memory_usage()
    assert usage.device_bytes == usage.peak_device_bytes == usage.limit


@pytest.mark.parametrize("host_limit", [None, "5MiB", 0])
def test_an_evicted_model_keeps_its_plans_and_graphs_and_is_saved_once(host_limit, emulator, opened, saved):
    device = emulator()
    cudaep.set_memory_limit(22 * MIB)
    sessions = warmed(opened, saved[:2], host_memory_limit=host_limit)
    for model, session in [*zip(saved, sessions, strict=False)] * 3:
        model.check(session)
        metrics = model.check(session)
    assert (metrics.refills, metrics.captures, metrics.plans, metrics.invalidations, metrics.moves) == (3, 1, 1, 0, 0)
    assert metrics.evicted_bytes == 3 * WEIGHTS and cudaep.memory_usage().peak_device_bytes <= 22 * MIB
    assert device.calls["download"] == {None: 12, "5MiB": 4, 0: 0}[host_limit]
    assert (metrics.loaded_bytes == WEIGHTS) == (host_limit is None)


def test_a_run_starts_before_its_refill_has_ended(emulator, opened, saved):
    device = emulator()
    (session,) = warmed(opened, saved[:1])
    session.sleep()
    before = device.calls.copy()
    saved[0].check(session)
    calls = device.calls - before
    assert calls["upload"] == 6 and calls["program_launch"] > 3 and calls["stream_wait"] == 1
    assert "event_wait" not in calls and "graph_launch" not in calls


@pytest.mark.parametrize("case", [tied, lambda: (layers(), [ids(3), ids(20)])])
@pytest.mark.parametrize("seed", range(3))
def test_lookups_do_not_wait_for_their_table(case, seed, emulator, monkeypatch):
    emulator(seed=seed)
    (graph, feeds), awaited = case(), []
    with cudaep.Session(graph) as session:
        expected = [session.run(feed)["y"].tobytes() for feed in feeds[:2]]
        session.sleep()
        stream, wait_for = session._holder._stream, session._holder._stream.wait_for
        monkeypatch.setattr(stream, "wait_for", lambda event: (awaited.append(event), wait_for(event)))
        assert session.run(feeds[0])["y"].tobytes() == expected[0]
        assert awaited and session._holder.store.refill.events[-1] not in awaited
        assert [session.run(feed)["y"].tobytes() for feed in feeds[:2]] == expected


def survives_a_refill(seed, emulator, opened, model, **options):
    emulator(seed=seed)
    (session,) = warmed(opened, [model], **options)
    with session:
        session.sleep()
        return model.is_right(session.run(model.feeds[2])["y"])


def test_any_interleaving_of_a_refill_gives_the_same_bits_but_only_with_its_fences(
    emulator, opened, saved, monkeypatch
):
    survives = functools.partial(survives_a_refill, emulator=emulator, opened=opened, model=saved[0])
    assert all(survives(seed, placement=at_random(seed) if seed % 2 else None) for seed in range(12))
    monkeypatch.setattr(refill.Follow, "__call__", lambda *_: False)
    assert not all(map(survives, range(12)))


def test_a_full_card_evicts_with_no_limit_and_no_warning(emulator, opened, saved, recwarn):
    emulator(capacity=32 * MIB)
    sessions = warmed(opened, saved[:3])
    for model, session in [*zip(saved, sessions, strict=False)] * 2:
        assert model.check(session).byte_hit_rate == 1
    assert sum(absent(*sessions)) > 0 and not recwarn


def test_results_take_room_from_idle_sessions_and_are_outside_the_limit(emulator, opened, saved):
    emulator(capacity=32 * MIB)
    cudaep.set_memory_limit(22 * MIB)
    (session,) = warmed(opened, saved[:1])
    array = cudaep.DeviceArray.from_numpy(np.ones(24 * MIB, np.uint8))
    assert absent(session) != [0]
    del array
    saved[0].check(session)


def test_a_model_larger_than_the_limit_pages_until_that_is_raised(opened, saved, recwarn):
    cudaep.set_memory_limit(18 * MIB)
    a, b = warmed(opened, saved[:2])
    assert saved[0].check(a).streamed_bytes and saved[1].check(b).streamed_bytes and not recwarn
    assert cudaep.memory_usage().peak_device_bytes <= 18 * MIB
    cudaep.set_memory_limit("50%")
    assert saved[0].check(a).resident_bytes == WEIGHTS
    cudaep.set_memory_limit(18 * MIB)
    assert saved[0].check(a).streamed_bytes and cudaep.memory_usage().peak_device_bytes <= 18 * MIB


def test_a_session_without_paging_is_never_evicted(opened, saved):
    (fixed,) = warmed(opened, saved[:1], paging=False)
    held = fixed.metrics().device_bytes
    with pytest.raises(cudaep.OutOfMemoryError, match="paging=False") as refusal:
        cudaep.set_memory_limit(MIB)
    assert named_limit(refusal.value) == held and cudaep.memory_usage().limit is None
    cudaep.set_memory_limit(held + MIB)
    with pytest.raises(cudaep.OutOfMemoryError, match="process's memory limit") as refusal:
        opened(saved[1])
    cudaep.set_memory_limit(named_limit(refusal.value))
    assert saved[1].check(opened(saved[1])).streamed_bytes and absent(fixed) == [0]


@pytest.mark.parametrize("allocator", ["vmm", "plain"])
@pytest.mark.parametrize("placement", [None, at_random(1, (Place.KEEP, Place.STREAM, Place.DISK))])
def test_sleep_gives_everything_back_and_wake_takes_it_again(allocator, placement, opened, saved):
    (session,) = warmed(opened, saved[:1], allocator=allocator, placement=placement)
    awake = session.metrics()
    for _ in range(2):
        session.sleep()
        session.sleep()
        session.synchronize()
        assert session.explain() and session.metrics().resident_bytes == cudaep.memory_usage().device_bytes == 0
        session.wake()
        assert session.metrics().resident_bytes == awake.resident_bytes
        saved[0].check(session)
    session.sleep()
    assert saved[0].check(session, 300).loaded_bytes == awake.loaded_bytes or placement
    session.sleep()
    session.close()
    with pytest.raises(cudaep.Error, match="closed"):
        session.wake()


def test_sleep_waits_for_calls_on_a_stream(opened, saved, device):
    session, stream = opened(saved[0]), open_device(device).stream()
    x = cudaep.DeviceArray.from_numpy(saved[0].feeds[2]["x"])
    outputs = []
    for _ in range(3):
        outputs.append(session.run({"x": x}, stream=stream.handle)["y"])
        session.sleep()
    assert all(saved[0].is_right(y.numpy()) for y in outputs)


def test_a_session_that_wakes_beside_another_library_pages_or_says_why_not(emulator, opened, saved):
    device = emulator(capacity=32 * MIB)
    (session,) = warmed(opened, saved[:1])
    session.sleep()
    theirs = device.allocate(12 * MIB), device.allocate(19 * MIB)
    with pytest.raises(cudaep.OutOfMemoryError, match="no room"):
        session.wake()
    device.free(theirs[1])
    with pytest.warns(RuntimeWarning, match="does not fit"):
        assert saved[0].check(session).streamed_bytes


@pytest.mark.parametrize("asleep", [False, True])
def test_a_limit_can_change_while_live(asleep, opened, saved):
    session = opened(saved[0], memory_limit="64MiB")
    saved[0].check(session, 300)
    for limit, fits in (20 * MIB, False), ("1GiB", True), (16 * MIB, False), (None, True):
        if asleep:
            session.sleep()
        session.set_memory_limit(limit)
        assert (session.metrics().device_bytes == 0) == asleep
        metrics = saved[0].check(session)
        assert (metrics.byte_hit_rate == 1) == fits and (fits or metrics.peak_device_bytes <= limit)
    with pytest.raises(cudaep.OutOfMemoryError) as refusal:
        session.set_memory_limit(1)
    assert saved[0].check(session).byte_hit_rate == 1
    session.set_memory_limit(named_limit(refusal.value))
    with pickle.loads(pickle.dumps(session)) as twin:
        assert saved[0].check(twin).peak_device_bytes <= named_limit(refusal.value)


@pytest.mark.parametrize("limit", [0, -1, "lots", "120%", True, [8]])
def test_a_limit_that_is_none_is_refused(limit, opened, saved):
    for set_limit in cudaep.set_memory_limit, opened(saved[0]).set_memory_limit:
        with pytest.raises(cudaep.OptionError, match="memory_limit"):
            set_limit(limit)


@pytest.mark.parametrize("call", ["map", "upload", "record", "event", "wait_for", "program", "download", "pin"])
def test_a_failure_while_sessions_swap_spoils_neither(call, emulator, opened, saved):
    device = emulator()
    cudaep.set_memory_limit(22 * MIB)
    a, b = warmed(opened, saved[:2], weight_load="required")
    device.fail(call, error=cudaep.DeviceError("refused"))
    with pytest.raises(cudaep.DeviceError, match="refused"):
        saved[0].check(a)
    for model, session in [(saved[0], a), (saved[1], b)] * 2:
        model.check(session)
    a.close()
    b.close()
    assert device.used_bytes() == 0


@pytest.mark.parametrize("host_limit", [None, 0])
def test_a_file_that_changed_matters_only_to_weights_without_a_copy(host_limit, opened, tmp_path):
    model = Saved(tmp_path, 0)
    (session,) = warmed(opened, [model], host_memory_limit=host_limit)
    model.path.write_bytes(bytes(model.path.stat().st_size))
    session.sleep()
    for _ in range(2):
        if host_limit is None:
            model.check(session)
            continue
        with pytest.raises(cudaep.ModelError, match="changed"):
            model.check(session)


@pytest.mark.parametrize("form", ["grouped", "concat"])
def test_generators_that_evict_each_other_at_every_token_keep_their_caches(form, opened):
    graphs, prompt = [decoder(form, layers=layers) for layers in (1, 2)], list(range(5, 25))
    generators = [opened(graph, cudaep.Generator) for graph in graphs]
    expected = [list(each.generate(prompt, 5)) for each in generators]
    cudaep.set_memory_limit(max(each.metrics().device_bytes for each in generators) + MIB)
    for each in generators:
        each.forget()
    found = zip(*(each.generate(prompt, 5) for each in generators), strict=True)
    assert list(map(list, zip(*found, strict=True))) == expected
    first, metrics = generators[0], generators[0].metrics()
    assert metrics.refills >= 5 and metrics.prompt_tokens == 2 * len(prompt)
    first.sleep()
    assert first.metrics().kv_bytes == 0
    assert list(first.generate(prompt, 5)) == expected[0] and first.metrics().reused_tokens == len(prompt) - 1


@pytest.mark.parametrize(("seed", "limit"), [(0, 24), (1, 34), (2, 50), (3, None)])
def test_threads_in_any_order_get_right_answers_within_the_limit(seed, limit, emulator, opened, saved, monkeypatch):
    emulator(seed=seed, capacity=(256 if limit else 48) * MIB)
    cudaep.set_memory_limit(limit and limit * MIB)
    models = [*saved, saved[0], saved[0]]
    options = [{}, {"host_memory_limit": "4MiB"}, {"allocator": "plain"}, {"memory_limit": "18MiB"}, {}, {}]
    sessions = in_threads(*(functools.partial(opened, m, **own) for m, own in zip(models, options, strict=True)))

    def work(rng):
        for index, action in rng.integers((len(models), 10), size=(20, 2)):
            if action == 0:
                sessions[index].sleep()
            elif action == 1:
                with cudaep.Session(models[index].path) as passing:
                    models[index].check(passing)
            else:
                models[index].check(sessions[index], 300 if action == 2 else 2)

    in_threads(*(functools.partial(work, np.random.default_rng([seed, thread])) for thread in range(4)))
    assert sum(session.metrics().refills for session in sessions) > 4
    assert cudaep.memory_usage().peak_device_bytes <= (limit or 48) * MIB


class Held:
    """An input that keeps its call running until it is let go."""

    def __init__(self, array):
        self._array, self.entered, self.go = cudaep.DeviceArray.from_numpy(array), threading.Event(), threading.Event()
        self.__dlpack_device__ = self._array.__dlpack_device__

    def __dlpack__(self, **arguments):
        self.entered.set()
        self.go.wait(60)
        return self._array.__dlpack__(**arguments)


def test_a_running_session_is_waited_for_and_not_robbed(opened, saved):
    cudaep.set_memory_limit(22 * MIB)
    waiting, running = warmed(opened, saved[:2])
    x = Held(saved[1].feeds[2]["x"])

    def wait():
        x.entered.wait(60)
        metrics = saved[0].check(waiting)
        return x.go.is_set() and metrics.byte_hit_rate == 1

    def let_go():
        x.entered.wait(60)
        time.sleep(0.1)
        x.go.set()

    y, waited, _ = in_threads(lambda: running.run({"x": x})["y"].numpy(), wait, let_go)
    assert saved[1].is_right(y) and waited


def test_scratch_that_another_call_has_only_just_leased_is_waited_for(opened, saved, monkeypatch):
    cudaep.set_memory_limit(22 * MIB)
    (waiting,) = warmed(opened, saved[:1])
    waiting.sleep()
    growing, leased, acquire = opened(saved[1]), threading.Event(), Account.acquire

    def slowly(account, tier, role, *request):
        made = acquire(account, tier, role, *request)
        if role is Role.ACTIVATIONS and not leased.is_set():
            leased.set()
            time.sleep(0.2)
        return made

    monkeypatch.setattr(Account, "acquire", slowly)
    _, metrics = in_threads(lambda: saved[1].check(growing), lambda: leased.wait(60) and saved[0].check(waiting))
    assert metrics.resident_bytes == WEIGHTS


def test_a_stream_of_calls_is_not_evicted_at_every_one(opened, saved, monkeypatch):
    monkeypatch.setattr(landlord, "PAUSE_SECONDS", 0.5)
    monkeypatch.setattr("cudaep.residency.store.STAY_SECONDS_PER_BYTE", 1)
    cudaep.set_memory_limit(22 * MIB)
    sessions = warmed(opened, saved[:2])

    def calls(model, session):
        return [model.check(session).refills for _ in range(10)][-1]

    assert sum(in_threads(*(functools.partial(calls, *pair) for pair in zip(saved, sessions, strict=False)))) <= 2


def test_a_callback_may_call_a_session_that_waits_for_its_own(opened, saved):
    cudaep.set_memory_limit(30 * MIB)
    (other,) = warmed(opened, saved[:1])
    loading = threading.Event()

    def progress(*_):
        if not loading.is_set():
            loading.set()
            time.sleep(0.1)
            saved[0].check(other)

    def disturb():
        loading.wait(60)
        saved[0].check(other)

    session, _ = in_threads(lambda: opened(saved[1], progress=progress), disturb)
    saved[1].check(session)


def test_a_session_that_is_collected_during_an_eviction_closes_afterwards(emulator, opened, saved, monkeypatch):
    device = emulator()
    cudaep.set_memory_limit(22 * MIB)
    (session,) = warmed(opened, saved[:1])
    dropped, unmap = [cudaep.Session(saved[1].path)], device.unmap
    monkeypatch.setattr(device, "unmap", lambda *span: (dropped.clear(), gc.collect(0), unmap(*span)))
    assert saved[0].check(session).device_bytes == device.used_bytes() and not dropped


def test_two_calls_that_each_need_the_others_scratch_both_finish(emulator):
    device, both = emulator(), threading.Barrier(2)
    cudaep.set_memory_limit(8 * MIB)

    def call(fill):
        with holder_on(device) as (holder, account), closing(device.stream()) as stream:
            holder.admit(())
            arena = open_arena(device, account, Role.ACTIVATIONS, "vmm")
            workspace = Workspace(arena, stream, holder, lambda: None)
            data, found = np.full(4 * MIB, fill, np.uint8), np.zeros(4 * MIB, np.uint8)
            stream.upload(workspace.address(4 * MIB), data.ctypes.data, data.nbytes)
            both.wait(60)
            stream.download(found.ctypes.data, workspace.address(8 * MIB), data.nbytes)
            arena.close(stream)
            return np.array_equal(found, data)

    assert in_threads(lambda: call(1), lambda: call(2)) == [True, True]
    assert cudaep.memory_usage().peak_device_bytes == 8 * MIB


def test_generators_in_threads_stream_right_tokens_with_room_for_one(opened):
    prompts = [[first, 9, 4] for first in range(5, 8)]
    generators = [opened(decoder("grouped", layers=layers), cudaep.Generator) for layers in (1, 2, 1)]

    def replies(generator):
        generator.forget()
        return [list(generator.generate(prompt, 4, logprobs=True)) for prompt in prompts]

    expected = list(map(replies, generators))
    cudaep.set_memory_limit(limit := max(each.metrics().peak_device_bytes for each in generators) + MIB)
    assert in_threads(*(functools.partial(replies, each) for each in generators)) == expected
    assert cudaep.memory_usage().peak_device_bytes <= limit


@pytest.mark.parametrize("host_limit", [None, 0])
def test_packed_weights_and_segments_sleep_too(host_limit, opened):
    body = "h = MatMul(x, w) p = Greater(h, zero) n = NonZero(p) t = Transpose(n) g = GatherND(h, t) y = Mul(g, g)"
    w = written.draw(256, 256).astype(ml_dtypes.bfloat16).astype(np.float16)
    graph = written.model(f"(float16[N, 256] x) => (y) {{ {body} }}", w=w, zero=np.zeros((), np.float16))
    session = opened(graph, weight_compression="always", host_memory_limit=host_limit)
    feed = {"x": written.draw(2, 256, dtype=np.float16)}
    expected = session.run(feed)["y"].tobytes()
    assert 0 < session.metrics().resident_bytes < w.nbytes
    for _ in range(3):
        session.sleep()
        assert session.metrics().device_bytes == 0 and session.run(feed)["y"].tobytes() == expected
