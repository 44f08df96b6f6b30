"""Comparing a few nodes with ONNX Runtime's CPU provider."""

import numpy as np
import onnxruntime
from numpy.testing import assert_allclose

import cudaep
from tests.models import declare, model


def agree(body, *feeds, opset=21, outputs="y", shapes=None, tolerance=1e-5, **initializers):
    """Runs each feed in one session, and returns its metrics. `shapes` names the dimensions that vary."""
    declared = ", ".join(declare(name, array, (shapes or {}).get(name)) for name, array in feeds[0].items())
    proto = model(f"({declared}) => ({outputs}) {{ {body} }}", opset, **initializers)
    peer = onnxruntime.InferenceSession(proto.SerializeToString(), providers=["CPUExecutionProvider"])
    with cudaep.Session(proto) as session:
        for feed in feeds:
            for got, want in zip(session.run(feed).values(), peer.run(None, feed), strict=True):
                assert (got.dtype, got.shape) == (want.dtype, want.shape)
                assert_allclose(got.astype(np.float64), want.astype(np.float64), tolerance, tolerance)
        return session.metrics().as_dict()
