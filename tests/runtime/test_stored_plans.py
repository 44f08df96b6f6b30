"""A plan from the disk cache is the one that planning would make, or it is not used."""

import os
import pickle
import subprocess
import sys
import threading
from contextlib import closing

import numpy as np
import onnx
import pytest

import cudaep
from cudaep import custom, disk_cache
from cudaep.graph import files
from cudaep.graph.read import open_model
from cudaep.observe.explain import explain_plan
from cudaep.ops import registry
from cudaep.plan.steps import Convolution, Gemm, Launch
from cudaep.plan.traits import Traits
from cudaep.runtime import stored_plans
from cudaep.runtime.plan_format import from_bytes, to_bytes
from cudaep.runtime.planner import Planner
from tests.generation import decoders
from tests.models import draw, model
from tests.packing.matrices import BF16, layer

TEXT = "(int64[N] i) => (y) { t = Gather(w, i) s = Mul(a, a) y = Mul(t, s) }"
W, FEED = draw(5, 300), {"i": np.array([4, 0, 2])}


@pytest.fixture(autouse=True)
def planned(tmp_path, monkeypatch):
    """Has an entry for each plan that was made, and not read."""
    folder, finish, made = disk_cache.folder, Planner.finish, []
    monkeypatch.setattr(disk_cache, "folder", lambda kind: tmp_path / kind if kind == "plans" else folder(kind))
    monkeypatch.setattr(stored_plans, "LEAST_NODES", 0)
    monkeypatch.setattr(stored_plans, "enabled", True)
    monkeypatch.setattr(Planner, "finish", lambda *arguments: made.append(1) or finish(*arguments))
    return made


def saved(tmp_path, proto=None, a=2.0):
    onnx.save(proto or model(TEXT, w=W, a=np.float32(a)), tmp_path / "model.onnx")
    return tmp_path / "model.onnx"


def answer(path, **options):
    with cudaep.Session(path, **options) as session:
        return session.run(FEED)["y"]


def test_a_stored_plan_serves_other_shapes_and_names_its_faults(tmp_path, planned):
    path = saved(tmp_path)
    answer(path)
    with cudaep.Session(path) as session:
        np.testing.assert_array_equal(session.run(FEED)["y"], 4 * W[FEED["i"]])
        with pytest.raises(cudaep.InputError, match=r"Gather\): index 5 is out of range for an axis of size 5"):
            session.run({"i": np.array([1, 5])})
    assert len(planned) == 1


def test_a_later_plan_reads_the_weights_that_the_stored_one_packed(tmp_path, planned):
    path, found = saved(tmp_path, layer(BF16)), []
    for _ in range(2):
        with cudaep.Session(path, weight_compression="always") as session:
            y = session.run({"x": draw(5, 128, dtype=BF16)})["y"]
            session.run({"x": draw(0, 128, dtype=BF16)})
            metrics = session.metrics()
            found.append((y.tobytes(), metrics.packed_bytes, metrics.resident_bytes, metrics.loaded_bytes))
    assert found[0] == found[1] and metrics.packed_bytes and len(planned) == 2


def test_a_calls_plan_is_stored_too_and_serves_only_the_sizes_that_pass_its_guards(tmp_path, planned):
    text = "(float[N, L] x) => (y) { s = Softmax(x) y = Mul(s, a) }"
    path, counts = saved(tmp_path, model(text, a=np.float32(2))), []
    for length in (300, 301, 1500, 1501, 302):
        with cudaep.Session(path) as session:
            y = session.run({"x": np.zeros((2, length), np.float32)})["y"]
        np.testing.assert_allclose(y, np.full((2, length), 2 / length), rtol=1e-6)
        counts.append(len(planned))
    assert counts == [2, 2, 3, 3, 3]


def test_a_calls_entry_does_not_list_what_the_loader_read(tmp_path, monkeypatch):
    listed, contents = [], stored_plans._contents
    monkeypatch.setattr(stored_plans, "_contents", lambda own, ranges: listed.append(ranges) or contents(own, ranges))
    with cudaep.Session(saved(tmp_path, layer(BF16)), weight_load="off") as session:
        session.run({"x": draw(0, 128, dtype=BF16)})
    assert listed[1:] == [[[]]]


def test_a_large_entry_is_written_behind_and_outlives_its_session(tmp_path, planned, monkeypatch):
    monkeypatch.setattr(stored_plans, "MOST_AWAITED_BYTES", 0)
    expected = answer(path := saved(tmp_path))
    for thread in threading.enumerate():
        if thread.name == "cudaep-store-plan":
            thread.join()
    np.testing.assert_array_equal(answer(path), expected)
    assert len(planned) == 1


def test_a_generator_plans_neither_its_prompt_nor_its_steps_again(tmp_path, planned):
    graph, prompt, counts = decoders.decoder("grouped"), decoders.prompt_of(5), []
    path = saved(tmp_path, onnx.load_from_string(graph))
    for context in (32, 32, 48):
        with cudaep.Generator(path, context_length=context) as generator:
            decoders.assert_greedy(graph, prompt, list(generator.generate(prompt, 4)), 4)
        counts.append(len(planned))
    assert counts == [2, 2, 4]


def test_another_process_reads_it_and_holds_each_weight_once(tmp_path):
    script = f"""
import numpy as np, cudaep, pathlib
from cudaep import disk_cache
from cudaep.runtime import stored_plans
folder, stored_plans.LEAST_NODES = disk_cache.folder, 0
disk_cache.folder = lambda kind: pathlib.Path({str(tmp_path)!r}, kind) if kind == "plans" else folder(kind)
session = cudaep.Session({str(path := saved(tmp_path))!r})
(linked,) = session._engine._plans.linked
assert session._engine._planner.finished == 0 and len(linked.uses) > 0
assert all(hash(use.weight) == hash((use.weight.nbytes, use.weight.pieces)) for use in linked.uses)
print(session.run({{"i": np.array([4, 0, 2])}})["y"].sum())
"""
    expected = answer(path).sum()
    assert np.float32(subprocess.check_output([sys.executable, "-c", script], text=True)) == expected


def test_other_contents_are_noticed_where_timestamps_do_not_tell(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "_stamp", lambda status: (status.st_size,))
    for a in (2.0, 3.0, 2.0):
        np.testing.assert_array_equal(answer(saved(tmp_path, a=a)), a * a * W[FEED["i"]])


def test_other_options_initializers_code_or_operators_plan_again(tmp_path, planned, monkeypatch):
    answer(path := saved(tmp_path))
    answer(path, allow_tf32=True)
    answer(path, weight_compression="always")
    np.testing.assert_array_equal(answer(path, initializers={"a": np.float32(3)}), 9 * W[FEED["i"]])
    np.testing.assert_array_equal(answer(path), 4 * W[FEED["i"]])
    assert len(planned) == 4
    with monkeypatch.context() as patch:
        patch.setattr(stored_plans, "_CODE", "upgraded")
        answer(path)
    monkeypatch.setattr(registry, "OPERATORS", dict(registry.OPERATORS))
    custom.operator("own", "Unused")(lambda x: x)
    answer(path)
    assert len(planned) == 6


class Calling:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


@pytest.mark.parametrize("kind", ["empty", "cut", "calling"])
def test_an_entry_that_is_no_plan_is_replaced_and_runs_nothing(tmp_path, planned, kind):
    expected = answer(path := saved(tmp_path))
    (entry,) = tmp_path.glob("plans/*")
    data = {"empty": b"", "cut": disk_cache.read(entry)[:-9], "calling": pickle.dumps(Calling(tmp_path / "made"))}
    disk_cache.write(entry, data[kind], 1 << 20)
    for _ in range(2):
        np.testing.assert_array_equal(answer(path), expected)
    assert len(planned) == 2 and not (tmp_path / "made").exists()


def test_every_kind_of_step_is_plain_data(tmp_path):
    text = """(float16[N, 64, 32, 32] x) => (y) {
        c = Conv<pads=[1, 1, 1, 1]>(x, k) r = Reshape(c, rows) q = MatMul(r, w) t = Transpose<perm=[0, 1, 3, 2]>(q)
        s = MatMul(q, t) p = Softmax(s) a = MatMul(p, q) y = MatMul(a, t)
    }"""
    arrays = {"k": draw(64, 64, 3, 3, dtype=np.float16), "w": draw(128, 128, dtype=np.float16)}
    with closing(open_model(saved(tmp_path, model(text, rows=np.array([0, 1, 512, 128]), **arrays)))) as source:
        _, plan = Planner(source.model, Traits(90, 132, 227 << 10), tf32=False).try_out()
        again = from_bytes(b"".join(to_bytes(plan, source.files)), source.files)
    assert {type(step) for step in again.steps} == {Launch, Gemm, Convolution}
    assert explain_plan(again) == explain_plan(plan)
