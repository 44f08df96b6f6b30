import re

import onnx
import pytest

from cudaep.ops.registry import NEWEST_OPSET, OLDEST_OPSET
from tests.conformance.cases import all_cases
from tests.conformance.exclusions import EXCLUSIONS
from tests.conformance.listing import MARKED, PAGE, listing

pytestmark = pytest.mark.skipif(onnx.defs.onnx_opset_version() < NEWEST_OPSET, reason="onnx lacks the newest opset")


def test_the_docs_list_the_registered_operators():
    page = PAGE.read_text("utf-8")
    assert MARKED.search(page)[0] == listing(), "run python -m tests.conformance.listing"
    assert f"opsets {OLDEST_OPSET} to {NEWEST_OPSET}" in page


def test_every_exclusion_names_a_case():
    assert [x.names for x in EXCLUSIONS if not any(re.fullmatch(x.names, case.name) for case in all_cases())] == []
