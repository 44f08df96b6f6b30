"""ONNX's node tests. Choose an operator's with `-k Resize-`."""

import pytest

from tests.conformance.cases import all_cases, judge


@pytest.mark.parametrize("case", all_cases(), ids=lambda case: f"{case.operator}-{case.name}")
def test_node(case, record_property):
    end = "failed"
    try:
        end = judge(case)
    finally:
        record_property("conformance", (case.counted, end))
