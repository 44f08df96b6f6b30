import dataclasses
import logging
import re

import pytest

import cudaep
import cudaep.onnxruntime
from cudaep.observe.metrics import Metrics
from cudaep.options import Options
from tests.clients import require
from tests.documents import DOCS, blocks, run_page

ELSEWHERE = "ray.md", "custom-operators.md"  # their own tests run them
NEEDS = {
    "command-line.md": ["onnxruntime", "tokenizers"],
    "generation.md": ["tokenizers"],
    "metrics.md": ["prometheus_client"],
    "profiling.md": ["nvtx", "tokenizers"],
}
PAGES = sorted(DOCS.glob("*.md"))
WITH_EXAMPLES = [
    page.name
    for page in PAGES
    if page.name not in ELSEWHERE and (blocks(page, "python") or "\ncudaep " in "\n".join(["", *blocks(page, "sh")]))
]


@pytest.fixture
def undone():
    """What examples set for the whole process."""
    handlers = logging.root.handlers[:]
    yield
    logging.root.handlers[:] = handlers
    logging.getLogger("cudaep").setLevel(logging.NOTSET)
    cudaep.onnxruntime.uninstall()
    cudaep.clear_sessions()
    cudaep.set_memory_limit(None)


@pytest.mark.parametrize("page", WITH_EXAMPLES)
def test_the_examples_run(page, tmp_path, undone):
    require(*NEEDS.get(page, ()))
    run_page(page, tmp_path).clear()


@pytest.mark.parametrize(("record", "page"), [(Metrics, "metrics.md"), (Options, "api.md")])
def test_every_metric_and_option_has_its_row(record, page):
    named = re.findall(r"`(\w+)`", " ".join(re.findall(r"^\|[^|]*", (DOCS / page).read_text(), re.MULTILINE)))
    assert {field.name for field in dataclasses.fields(record)} <= set(named)


def test_every_link_leads_to_a_file_and_a_heading():
    broken = []
    for page in *PAGES, DOCS.parent / "README.md":
        for file, anchor in re.findall(r"\]\((?!https?:)([\w./-]*)(?:#([\w-]+))?\)", page.read_text()):
            target = page.parent / file if file else page
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE) if anchor and target.exists() else []
            anchors = [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
            if not target.exists() or (anchor and anchor not in anchors):
                broken.append(f"{page.name}: {file}#{anchor}")
    assert not broken
