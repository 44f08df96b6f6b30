import random

from hypothesis import given, note, settings
from hypothesis import strategies as st

from tests.random_graphs import SIZES, Graph


@settings(max_examples=40, derandomize=True, deadline=None, database=None)
@given(seed=st.integers(0, 2**32), length=st.sampled_from([6, 10, 14]), sizes=st.permutations(SIZES))
def test_a_random_graph_agrees_with_numpy_and_the_reference_at_every_shape(seed, length, sizes):
    graph = Graph(random.Random(seed), length)
    note(graph.text())
    graph.check(sizes)


def test_the_reference_confirms_most_graphs():
    assert sum(Graph(random.Random(seed), 4).check(SIZES[:2]) > 0 for seed in range(10)) >= 7
