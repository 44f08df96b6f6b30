"""A model of like layers, with 8 MiB of weights."""

from tests.models import draw, model

WIDTH, LAYERS = 512, 8
LIMIT = "6MiB"
X = {"x": draw(2, WIDTH)}


def layers():
    body = " ".join(f"p{n} = MatMul(h{n}, w{n})  h{n + 1} = Tanh(p{n})" for n in range(LAYERS))
    weights = {f"w{n}": draw(WIDTH, WIDTH, seed=n) / 20 for n in range(LAYERS)}
    return model(f"(float[N, {WIDTH}] x) => (y) {{ h0 = Identity(x) {body} y = Softmax(h{LAYERS}) }}", **weights)
