"""The report, as a real browser shows it."""

import os
import re
import shutil
import subprocess

import numpy as np
import pytest

import cudaep
from tests.clients import client, lacking
from tests.observe.layers import LIMIT, X, layers

MARKUP = "</title></svg><script>document.body.remove()</script><img src=x>"
COLOURS = {"keep": (0x2F, 0x7E, 0xD8), "stream": (0xEE, 0x93, 0x22), "disk": (0xA0, 0x5A, 0xC7)}
OFFLINE = (
    *("--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"),
    *("--no-first-run", "--host-resolver-rules=MAP * ~NOTFOUND"),
)


def browse(page, *flags):
    if not (browser := shutil.which("chromium") or shutil.which("chromium-browser")):
        lacking("Chromium is not installed")
    command = [browser, "--headless", "--disable-gpu", f"--user-data-dir={page.parent / 'browser'}", *OFFLINE, *flags]
    command += ["--no-sandbox"] * (os.geteuid() == 0)  # without which it does not start as root
    return subprocess.run([*command, page.as_uri()], capture_output=True, text=True, check=True, timeout=120).stdout


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    graph, page = layers(), tmp_path_factory.mktemp("report") / "report.html"
    graph.graph.node[1].name = graph.graph.node[1].input[1] = graph.graph.initializer[0].name = MARKUP
    with cudaep.Session(graph, memory_limit=LIMIT, host_memory_limit="3MiB") as session:
        session.name = MARKUP
        cudaep.report(session, X, page, runs=2)
        return page, session.metrics()


def test_the_page_draws_one_call_and_needs_no_other_file(report):
    page, metrics = report
    text = page.read_text()
    assert len(re.findall(r'<rect class="copy', text)) == metrics.streamed_bytes >> 20
    assert len(re.findall(r'<rect class="compute[^>]*><title>[^<]*MatMul', text)) == 8
    assert not re.search(r"<(script|img|link)\b|url\(|https?:", text)


def test_a_browser_shows_names_as_text_and_each_place_as_wide_as_its_bytes(report):
    page, metrics = report
    picture = page.with_suffix(".png")
    document = browse(page, "--dump-dom", f"--screenshot={picture}", "--window-size=1100,900")
    assert f"<h1>{MARKUP.replace('<', '&lt;').replace('>', '&gt;')}</h1>" in document
    assert "<img" not in document and document.count("<section") == 4
    pixels = np.asarray(client("PIL.Image").open(picture).convert("RGB"))
    counts = np.stack([(pixels == colour).all(axis=2).sum(axis=1) for colour in COLOURS.values()], axis=1)
    strip = counts[np.flatnonzero(counts.all(axis=1))[0]]  # the first row that has them all
    nbytes = np.array([metrics.resident_bytes, metrics.streamed_bytes, metrics.disk_bytes])
    assert strip.sum() > 900
    np.testing.assert_allclose(strip / strip.sum(), nbytes / nbytes.sum(), atol=0.01)


def test_a_closed_session_has_no_report(resident, tmp_path):
    with cudaep.Trace() as trace:
        resident.run(X)
    resident.close()
    with pytest.raises(cudaep.Error, match="still open"):
        trace.report(resident, tmp_path / "report.html")
