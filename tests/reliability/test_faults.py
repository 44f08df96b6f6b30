"""Every n-th call of every kind fails once, or meets Ctrl-C, in lives that load, run, page, evict and close."""

import errno
import functools
import gc
import os
import re
import signal
import threading
from collections import Counter
from contextlib import ExitStack, contextmanager

import numpy as np
import onnx
import pytest

import cudaep
import cudaep.device
from cudaep.device.emulator import compiler
from cudaep.device.emulator.device import Emulator
from cudaep.graph.files import File
from cudaep.memory import arena
from cudaep.memory.governor import Tier, governor_for
from cudaep.residency import heaps, landing
from cudaep.residency.placement import Place
from tests.generation.decoders import decoder, prompt_of
from tests.models import draw, model
from tests.packing.matrices import matrix
from tests.residency.paged import everywhere, ids
from tests.runtime.cases import host, on_device

PAGE = 16 << 10


class Faults:
    """The emulator's calls, and beside them reads of files, compiles, looks at the `cancel` event and Ctrl-C."""

    def __init__(self, patch):
        self.device = Emulator(capacity=64 << 20)
        self._own, self._due, self._lock = Counter(), None, threading.Lock()
        patch.setitem(cudaep.device._opened, "emulator", self.device)
        patch.setenv("CUDAEP_DEVICE", "emulator")
        self.cancel = threading.Event()
        patch.setattr(self.cancel, "is_set", lambda: self._strikes("cancel"))
        self._watch_compiles(patch)
        self._watch_reads(patch)
        self._watch_memory(patch)

    @property
    def counts(self):
        return self.device.calls + self._own

    def fail(self, name, nth):
        if name in self._own:
            self._due = name, self._own[name] + nth
        else:
            self.device.fail(name, nth)

    def heal(self):
        self._due = None
        self.device.heal()
        self.device._kernels.clear()

    def _strikes(self, name):
        with self._lock:
            self._own[name] += 1
            return self._due == (name, self._own[name])

    def _watch_compiles(self, patch):
        one = functools.cache(lambda kernel, arch, load=compiler.load: load([kernel], arch)[0][0])

        def load(kernels, arch):
            if any(self._strikes("compile") for _ in kernels):
                raise cudaep.CompileError("asked to fail.")
            return [one(kernel, arch) for kernel in kernels], 0

        patch.setattr(compiler, "load", load)

    def _watch_reads(self, patch):
        """Native threads get a descriptor that is not open, and so leave each read to `File.read_into`."""
        descriptor, preadv, beyond = File.descriptor, os.preadv, 1 << 24

        def read(number, buffers, position):
            if self._strikes("read"):
                raise OSError(errno.EIO, os.strerror(errno.EIO))
            return preadv(number - beyond, buffers, position)

        patch.setattr(File, "descriptor", lambda file: descriptor(file) + beyond)
        patch.setattr(os, "preadv", read)

    def _watch_memory(self, patch):
        """Python hears of Ctrl-C as the driver call returns that it fell into."""
        enter = self.device._calls.enter

        @contextmanager
        def interrupted(name):
            with enter(name):
                yield
            heard = (
                re.search("map|page|allocate|free|pin", name) and threading.current_thread() is threading.main_thread()
            )
            if heard and self._strikes("interrupt"):
                signal.raise_signal(signal.SIGINT)

        patch.setattr(self.device._calls, "enter", interrupted)

    def assert_nothing_is_held(self, *context):
        governor = governor_for(self.device)
        for collect in False, True:  # a traceback can keep a returned array in a cycle
            if collect:
                gc.collect()
            for tier in Tier:
                governor.empty_caches(tier)
            memory = self.device._memory
            held = (*map(governor.held, Tier), memory.used, len(memory.pinned.sizes), len(memory._reserved.sizes))
            if not any(held):
                return
        raise AssertionError(f"{held} are held after {context}")


class Life:
    """What a user does: an action that raises one of our errors or is interrupted is done again, and must then work."""

    def __init__(self, faults, folder):
        self._faults, self._folder = faults, folder
        self.stack, self.answers, self.errors = ExitStack(), [], 0

    def do(self, action, *arguments, **named):
        try:
            return action(*arguments, **named)
        except (cudaep.Error, KeyboardInterrupt):
            self.errors += 1
        return action(*arguments, **named)

    def open(self, name, kind=cudaep.Session, **options):
        path = self._folder / f"{name}.onnx"
        if not path.exists():
            onnx.save(MODELS[name](), path)
        opened = self.do(kind, path, cancel=self._faults.cancel, **options)
        self.stack.callback(self.do, opened.close)
        return opened

    def run(self, session, *counts, place=np.asarray):
        for count in counts:
            answer = self.do(lambda count=count: host(session.run({"ids": place(ids(count)["ids"])})["y"]))
            self.answers.append(answer.tobytes())


def packable():
    body = "e = Gather(table, ids) y = MatMul(e, w)"
    return model(f"(int64[N] ids) => (y) {{ {body} }}", table=matrix(500, 128, "f4"), w=matrix(128, 32, "f4"))


def seamed():
    body = "k = Greater(ids, least) c = Compress(ids, k) y = Gather(table, c)"
    return model(f"(int64[N] ids) => (y) {{ {body} }}", least=100, table=matrix(500, 8, "f4"))


def wide(seed=0):
    """Eight weights of a page each, and three pages of scratch for each id."""
    steps = " ".join(f"a{i} = Add(h{i}, w{i}) h{i + 1} = CumSum(a{i}, zero)" for i in range(8))
    text = f"(int64[N] ids) => (y) {{ u = Unsqueeze(ids, one) h0 = Cast<to=11>(u) {steps} y = Identity(h8) }}"
    return model(text, zero=0, one=[1], **{f"w{i}": draw(PAGE // 8, dtype="f8", seed=seed + i) for i in range(8)})


def lookups():
    """A weight that is laid out by a kernel, and no product, which the emulator is slow at."""
    body = "e = Gather(table, ids) t = Transpose(w) c = Concat<axis=1>(t, t) y = Mul(e, c)"
    return model(f"(int64[N] ids) => (y) {{ {body} }}", table=draw(500, 1), w=draw(2048, 1))


MODELS = {
    "lookups": lookups,
    "wide": wide,
    "twin": lambda: wide(seed=9),
    "packable": packable,
    "seamed": seamed,
    "decoder": lambda: onnx.load_from_string(decoder("grouped", head=32, kv=2, layers=1)),
}


def running(life, allocator):
    session = life.open("lookups", allocator=allocator)
    life.run(session, 1, 1, 1, 3)  # launched, captured, replayed, and with more scratch
    life.run(session, 1, place=on_device)


def loading(life, name, **options):
    life.run(life.open(name, **options), 2)


def paging(life, place):
    life.run(life.open("lookups", placement=everywhere(place)), 3, 3, 3)


def growing(life, allocator):
    session = life.open("wide", memory_limit=LIMIT, allocator=allocator)
    life.run(session, 2, 2, 4, 2)
    assert session.metrics().peak_device_bytes <= LIMIT
    return session.metrics().evicted_bytes


def evicting(life):
    life.do(cudaep.set_memory_limit, LIMIT)
    life.stack.callback(life.do, cudaep.set_memory_limit, None)
    first, second = life.open("wide"), life.open("twin")
    for session in first, second, first:
        life.run(session, 2)
    life.do(first.sleep)
    life.run(first, 2)
    assert cudaep.memory_usage().peak_device_bytes <= LIMIT
    return second.metrics().refills


def generating(life):
    generator = life.open("decoder", cudaep.Generator)
    prompts = [prompt_of(10), prompt_of(10)[:9]]  # they share a page
    life.answers.append(list(map(list, life.do(generator.generate_batch, prompts, 2))))
    life.do(generator.sleep)
    life.answers.append(life.do(lambda: list(generator.generate(prompts[0], 2))))


LIMIT = 18 * PAGE
LIVES = {
    "run": functools.partial(running, allocator="vmm"),
    "run on plain memory": functools.partial(running, allocator="plain"),
    "load ordinarily": functools.partial(loading, name="lookups", weight_load="off"),
    "load with a head start": functools.partial(loading, name="lookups"),
    "load and pack": functools.partial(loading, name="packable", weight_compression="always"),
    "seams": functools.partial(loading, name="seamed"),
    "page from the host": functools.partial(paging, place=Place.STREAM),
    "page from disk": functools.partial(paging, place=Place.DISK),
    "grow": functools.partial(growing, allocator="vmm"),
    "grow on plain memory": functools.partial(growing, allocator="plain"),
    "evict": evicting,
    "generate": generating,
}
# The long lives leave out the calls whose code the short ones cover.
CALLS = {
    **dict.fromkeys(("run", "grow", "evict"), "^(?!cancel|event_close)"),
    "generate": "map|page|load$|copy|launch|capture|pin|interrupt",
}


@pytest.mark.parametrize("name", LIVES)
def test_after_any_one_failure_the_answers_are_right_and_all_memory_comes_back(
    name, monkeypatch, tmp_path, interruptible
):
    cudaep.device.open_device("emulator")  # the shared one must not be made with these pages
    for module in "memory", "device":
        monkeypatch.setattr(f"cudaep.device.emulator.{module}.GRANULE", PAGE // 4 if name == "generate" else PAGE)
    monkeypatch.setattr(heaps, "HEAP_BYTES", 8 * PAGE)
    monkeypatch.setattr(arena, "_LARGEST_HANDLE", 4 * PAGE)
    if "head start" in name:
        monkeypatch.setattr(landing, "LEAST_MODEL_BYTES", 0)
        monkeypatch.setattr(landing, "LEAST_TENSOR_BYTES", 0)
    faults = Faults(monkeypatch)

    def live(*failure):
        life, before = Life(faults, tmp_path), faults.counts
        if failure:
            faults.fail(*failure)
        try:
            with life.stack:
                moved = LIVES[name](life)
        except BaseException as error:
            error.add_note(f"with the failure {failure}")
            raise
        counts = faults.counts - before
        faults.heal()
        faults.assert_nothing_is_held(*failure)
        return life, counts, moved

    live()  # what is done once a process or a file
    expected, counts, moved = live()
    assert not expected.errors and moved != 0
    assert {"read", "compile", "cancel", "pin"} <= counts.keys()
    for call in filter(re.compile(CALLS.get(name.split()[0], "")).search, counts):
        for nth in range(1, counts[call] + 1):
            life, *_ = live(call, nth)
            assert call != "interrupt" or life.errors == 1, "Ctrl-C was lost"
            assert life.answers == expected.answers and life.errors <= 1, (call, nth)
