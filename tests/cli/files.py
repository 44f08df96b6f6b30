import numpy as np

from tests.models import model

X, COUNTS = np.array([[1, 2], [3, 4.5]], np.float32), np.array([1, 10])
Y = [[1, 2], [30, 45]]


def scaling():
    return model(
        "(float[batch, 2] x, int64[batch] counts) => (float[batch, 2] y, int64[batch] file) "
        "{ c = Cast <to = 1> (counts)  u = Unsqueeze(c, axis)  y = Mul(x, u)  file = Neg(counts) }",
        axis=np.array([1]),
    )
