"""A damaged or absurd model gets one of our errors, soon."""

from tests.reliability import mutations


def test_mutated_node_tests_are_planned_or_refused():
    for case in mutations.seeds():
        mutations.plan(mutations.mutated(case, 0))
