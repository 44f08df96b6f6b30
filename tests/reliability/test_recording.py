"""Where graphs cannot be recorded in a green context, plain streams take over."""

import numpy as np
import pytest

import cudaep
from cudaep.device import open_device
from cudaep.residency.placement import Place
from tests.models import model
from tests.residency.paged import everywhere

pytestmark = pytest.mark.gpu

_RNG = np.random.default_rng(0)
# Doubles go to cuDNN and cuBLASLt.
GRAPH = model(
    "(double[N, 64, 9, 9] x) => (y) { c = Conv(x, w) t = Tanh(c) y = MatMul(t, m) }",
    w=_RNG.standard_normal((64, 64, 3, 3)) / 24,
    m=_RNG.standard_normal((7, 40)),
)


def answers(**options):
    with cudaep.Session(GRAPH, **options) as session:
        feeds = [{"x": np.random.default_rng(n).standard_normal((2 + n // 4, 64, 9, 9))} for n in range(8)]
        return [session.run(feed)["y"] for feed in feeds], session.metrics()


@pytest.mark.parametrize("placement", [None, everywhere(Place.STREAM, 1 << 20)], ids=["resident", "paged"])
@pytest.mark.parametrize("fault", ["the driver has none", "a library fails in it"])
def test_plain_streams_take_over(fault, placement, monkeypatch, caplog):
    from cudaep.device.cuda.convolution import Convolutions
    from cudaep.device.cuda.recorder import Recorder

    green, execute = [], Convolutions.execute

    class Faulty(Recorder):
        def open_apart(self):
            if fault == "the driver has none":
                raise RuntimeError(fault)
            green.extend(streams := super().open_apart())
            return streams

    def refuse_green(self, plan, stream, *rest):
        if stream in [each.handle for each in green]:
            raise cudaep.DeviceError(fault)
        execute(self, plan, stream, *rest)

    expected, _ = answers(capture="off")
    device = open_device("cuda:0")
    monkeypatch.setattr(device, "_recorder", Faulty(device._context))
    monkeypatch.setattr(Convolutions, "execute", refuse_green)
    found, metrics = answers(capture="required", placement=placement)
    assert all(map(np.array_equal, found, expected))
    assert metrics.captures >= 2 and metrics.replays >= 4 and metrics.fallbacks == 0
    assert [fault in message for message in caplog.messages if "whole GPU" in message] == [True]
