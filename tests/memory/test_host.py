import pytest

from cudaep.memory import host

MEMINFO = "MemTotal:  64000 kB\nMemFree: 100 kB\nMemAvailable:  32000 kB\n"
VERSION_2 = {
    "outer/memory.max": "9000",
    "outer/memory.current": "5000",
    "outer/memory.stat": "anon 2000\nactive_file 1000\ninactive_file 2000\n",
    "outer/own/memory.max": "max",
    "outer/own/memory.current": "10",
}
VERSION_1 = {
    "memory/memory.limit_in_bytes": "8000",
    "memory/memory.usage_in_bytes": "7000",
    "memory/memory.stat": "total_inactive_file 500\n",
}


@pytest.mark.parametrize(
    ("membership", "files", "expected"),
    [
        ("0::/", {}, (32000 << 10, 64000 << 10)),
        ("0::/outer/own", VERSION_2, (7000, 9000)),
        ("5:cpu:/other\n4:memory:/as/the/host/names/it", VERSION_1, (1500, 8000)),
    ],
)
def test_the_tightest_cgroup_bounds_what_is_free(membership, files, expected, tmp_path, monkeypatch):
    for name, text in {"meminfo": MEMINFO, "self/cgroup": membership, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(host, "PROC", tmp_path)
    monkeypatch.setattr(host, "CGROUPS", tmp_path)
    assert host.host_memory() == expected
