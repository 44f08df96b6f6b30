import json

import pytest

import cudaep
from tests.clients import client
from tests.generation.decoders import decoder
from tests.observe.layers import X

NAME = 'a "b"\\\n} 1\ninjected{é'


def own(session):
    [found] = (each for each in cudaep.metrics()["sessions"] if each["number"] == session.number)
    return found


@pytest.fixture
def scrape():
    """As Prometheus reads it: the families by name."""
    prometheus, parser = client("prometheus_client"), client("prometheus_client.parser")
    registry = prometheus.CollectorRegistry()
    registry.register(client("cudaep.integrations.prometheus").Collector())
    return lambda: {
        family.name: family
        for family in parser.text_string_to_metric_families(prometheus.generate_latest(registry).decode())
    }


def value(family, **labels):
    [sample] = (sample for sample in family.samples if labels.items() <= sample.labels.items())
    return sample.value


def test_the_snapshot_is_json_and_its_roles_add_up(paged, device):
    paged.name = NAME
    paged.run(X)
    snapshot = json.loads(json.dumps(cudaep.metrics(), allow_nan=False))
    session, metrics = own(paged), paged.metrics()
    assert (session["name"], session["device"], session["limit_bytes"]) == (NAME, device, 6 << 20)
    assert session["metrics"]["streamed_bytes"] == metrics.streamed_bytes > 0
    assert sum(session["held_bytes"]["device"].values()) == metrics.device_bytes
    [whole] = (each for each in snapshot["devices"] if each["device"] == device)
    assert whole["held_bytes"]["pinned"]["weights"] >= metrics.streamed_bytes
    assert metrics.device_bytes <= whole["nvml"]["memory_used_bytes"] <= whole["nvml"]["memory_total_bytes"]


def test_prometheus_gets_conventional_names_for_each_open_session(scrape, paged, resident, device):
    paged.name = resident.name = NAME
    for _ in range(3):
        paged.run(X)
    families, labels = scrape(), {"model": NAME, "session": str(paged.number), "device": device}
    replays = families["cudaep_session_replays"]
    assert (replays.type, replays.samples[0].name) == ("counter", "cudaep_session_replays_total")
    assert (value(replays, **labels), value(replays, session=str(resident.number))) == (2, 0)
    metrics = paged.metrics()
    assert value(families["cudaep_session_load_seconds"], **labels) == metrics.load_microseconds / 1e6
    assert value(families["cudaep_session_byte_hit_ratio"], **labels) == metrics.byte_hit_rate < 1
    assert families["cudaep_session_streamed_bytes"].type == "gauge"
    assert value(families["cudaep_device_held_bytes"], device=device, tier="device", role="weights") >= 8 << 20
    assert value(families["cudaep_nvml_memory_total_bytes"], device=device) > 1 << 30
    assert all(name.startswith("cudaep_") and family.documentation for name, family in families.items())
    paged.close()
    assert all(sample.labels["session"] != str(paged.number) for sample in scrape()["cudaep_session_replays"].samples)


def test_a_generator_is_traced_and_counted_too(scrape):
    with cudaep.Generator(decoder("grouped")) as generator:
        expected = list(generator.generate([1, 2, 3], 4))
        generator.forget()
        with cudaep.Trace() as trace:
            assert list(generator.generate([1, 2, 3], 4)) == expected
        assert value(scrape()["cudaep_session_generated_tokens"], session=str(generator.number)) == 8
    assert sum(step.calls for step in trace.profile().steps if "choose the token" in step.label) == 4


def test_nvtx_ranges_name_each_step_that_is_launched(resident, monkeypatch):
    nvtx, names = client("nvtx"), []
    annotate, expected = nvtx.annotate, resident.run(X)["y"]
    monkeypatch.setattr(nvtx, "annotate", lambda name, **others: names.append(name) or annotate(name, **others))
    with client("cudaep.integrations.nvtx").Ranges():
        assert (resident.run({"x": X["x"][:1]})["y"] == expected[:1]).all()
        assert "launch" in names and any("Softmax" in name for name in names)
        assert (resident.run(X)["y"] == expected).all()
    assert names[-2:] == ["capture", "replay"]
    names.clear()
    resident.run(X)
    assert not names
