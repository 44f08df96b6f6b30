"""A decoder's cache, declared as the onnxruntime-genai builder does, and when it is updated in place."""

import contextlib
import dataclasses

import numpy as np
import onnx
import pytest

import cudaep
from cudaep.graph.read import open_model
from cudaep.kernels.nvrtc import compile_kernels
from cudaep.plan.plan import output_buffer
from cudaep.plan.sizes import key
from cudaep.plan.steps import Address, buffers_of, operands_of
from cudaep.plan.traits import Traits
from cudaep.residency.uses import uses_of
from cudaep.runtime.planner import Example, Planner
from tests.models import draw, model

H100 = Traits(90, 132, 232448)


def decoder(more_outputs="", more_nodes=""):
    past = "float16[batch, 2, past, size]"
    proto = model(
        f"""(float16[batch, tokens, 256] x, int64[batch, total] mask, {past} past_k, {past} past_v)
            => (y, k, v {more_outputs}) {{
            count = ReduceSum<keepdims=0>(mask, one) index = Sub(count, one) last = Cast<to=6>(index)
            length = Shape<start=1>(mask) total = Cast<to=6>(length)
            y, k, v = com.microsoft.GroupQueryAttention<num_heads=4, kv_num_heads=2, do_rotary=1>
                (x, "", "", past_k, past_v, last, total, cos, sin)
            {more_nodes}
        }}""",
        one=[1],
        cos=np.cos(draw(100, 16, dtype=np.float16)),
        sin=np.sin(draw(100, 16, dtype=np.float16)),
    )
    proto.opset_import.append(onnx.helper.make_opsetid("com.microsoft", 1))
    return proto


def plan(proto, past, total, traits=H100):
    caches = [Example((1, 2, past, 32), updated_by=output) for output in (1, 2)]
    with contextlib.closing(open_model(proto)) as opened:
        return Planner(opened.model, traits, False).plan([Example((1, 1, 256)), Example((1, total)), *caches])


def test_a_symbolic_head_size_still_gives_a_plan_at_load():
    with contextlib.closing(open_model(decoder())) as opened:
        _, nominal = Planner(opened.model, H100, False).try_out()
    assert [use.looked_up for use in uses_of(nominal.steps)] == [True, True]  # the rotary tables


def test_a_shared_buffer_is_written_through_its_input_whatever_the_total():
    found = plan(decoder(), 64, 20)
    assert found.updated == {1, 2}
    assert not {output_buffer(1), output_buffer(2)} & {buffer for step in found.steps for buffer in buffers_of(step)}
    (((total,), _),) = key(found.symbols[2])
    operands = [x for step in found.steps if "GroupQueryAttention" in step.label for x in operands_of(step)]
    sizes = [key(x.offset if isinstance(x, Address) else x) for x in operands]
    assert not [size for size in sizes if isinstance(size, tuple) and any(total in monomial for monomial, _ in size)]


def test_a_cache_that_grows_or_has_another_reader_is_copied():
    assert not plan(decoder(), 19, 20).updated
    assert plan(decoder(", z", "z = Neg(past_k)"), 64, 20).updated == {2}


def test_token_by_token_is_the_same_as_all_at_once():
    x, empty = draw(2, 20, 256, dtype=np.float16), np.zeros((2, 2, 0, 32), np.float16)
    with cudaep.Session(decoder()) as session:

        def step(start, end, k=empty, v=empty):
            return session.run({"x": x[:, start:end], "mask": np.ones((2, end), np.int64), "past_k": k, "past_v": v})

        whole, last = step(0, 20), step(0, 12)
        for end in range(13, 21):
            last = step(end - 1, end, last["k"], last["v"])
            np.testing.assert_allclose(last["y"][:, 0], whole["y"][:, end - 1], atol=3e-3)
        np.testing.assert_array_equal(last["k"], whole["k"])
        assert session.metrics().plans <= 3  # from loading, without a past, and with one


@pytest.mark.parametrize("arch", [75, 80, 120])
def test_the_kernels_compile_for_other_architectures(arch):
    steps = plan(decoder(), 64, 20, dataclasses.replace(H100, arch=arch, shared_bytes=65536)).steps
    assert all(compile_kernels([step.kernel for step in steps], arch)[0])
