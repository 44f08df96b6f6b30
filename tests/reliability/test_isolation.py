"""The sanitizers and the fuzzer rely on it to bring an overrun to light."""

from contextlib import nullcontext

import numpy as np
import pytest

import cudaep
from cudaep import custom
from cudaep.ops import registry
from cudaep.runtime import stored_plans
from tests.models import model
from tests.reliability.isolation import isolated

SOURCE = 'extern "C" __global__ void peek(const float* x, float* y) { y[0] = x[AT]; }'


@pytest.mark.parametrize(("at", "apart", "caught"), [(7, True, False), (8, False, False), (8, True, True)])
def test_a_read_past_a_tensor_shows_only_in_isolation(at, apart, caught, monkeypatch, request):
    def peek(x):
        outputs = [(x.dtype, [1])]
        return custom.launch(SOURCE, "peek", inputs=[x], outputs=outputs, blocks=1, threads=1, defines={"AT": at})

    monkeypatch.setattr(stored_plans, "enabled", stored_plans.enabled)  # which a custom operator switches off
    custom.operator("own", "Peek")(peek)
    request.addfinalizer(lambda: registry.OPERATORS.pop(("own", "Peek")))
    proto = model("(float[8] x) => (y) { n = Neg(x) y = own.Peek(n) }")
    proto.opset_import.add(domain="own", version=1)
    with (
        pytest.raises(cudaep.DeviceError, match="peek") if caught else nullcontext(),
        isolated() if apart else nullcontext(),
        cudaep.Session(proto, device="emulator") as session,
    ):
        session.run({"x": np.ones(8, np.float32)})
