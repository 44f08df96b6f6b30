"""A collector for prometheus-client: `REGISTRY.register(Collector())`."""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any

from prometheus_client import Metric, registry

from cudaep.device import opened_devices
from cudaep.observe.opened import opened
from cudaep.observe.snapshot import of_device, of_session

_RENAMED = {"byte_hit_rate": "byte_hit_ratio"}  # to Prometheus a rate is per second
_NVML = {
    "memory_used_bytes": "Memory that all processes use",
    "memory_total_bytes": "All of the GPU's memory",
    "utilization_ratio": "The share of recent time in which a kernel ran",
    "temperature_celsius": "The temperature of the GPU's die",
    "power_watts": "The board's power draw",
}


class _Families(dict[str, Metric]):
    def add(self, name: str, meaning: str, labels: dict[str, str], value: float | None, grows: bool = False) -> None:
        if value is not None:
            name = f"cudaep_{name}"
            if name not in self:
                self[name] = Metric(name, meaning, "counter" if grows else "gauge")
            self[name].add_sample(name + "_total" * grows, labels, value)

    def add_memory(self, scope: str, labels: dict[str, str], figures: Mapping[str, Any]) -> None:
        self.add(f"{scope}_limit_bytes", "The ceiling on device memory", labels, figures["limit_bytes"])
        for tier, roles in figures["held_bytes"].items():
            for role, nbytes in roles.items():
                self.add(
                    f"{scope}_held_bytes", "Memory by tier and role", labels | {"tier": tier, "role": role}, nbytes
                )


class Collector(registry.Collector):
    """Reads all open sessions and generators at each scrape, so calls pay nothing for it."""

    def describe(self) -> Iterable[Metric]:
        """Which metrics there are depends on what is open."""
        return []

    def collect(self) -> Iterable[Metric]:
        families = _Families()
        for observed in opened():
            figures, metrics = of_session(observed), observed.metrics()
            labels = {"model": str(observed.name), "session": str(observed.number), "device": figures["device"]}
            families.add_memory("session", labels, figures)
            for field in dataclasses.fields(metrics):
                name, value = _RENAMED.get(field.name, field.name), getattr(metrics, field.name)
                if name.endswith("_microseconds"):
                    name, value = name.replace("_microseconds", "_seconds"), value / 1e6
                families.add(f"session_{name}", field.metadata["meaning"], labels, value, field.metadata["grows"])
        for figures in map(of_device, opened_devices()):
            labels = {"device": figures["device"]}
            families.add("device_info", "The device's product name", labels | {"name": figures["description"]}, 1)
            families.add_memory("device", labels, figures)
            for name, value in figures["nvml"].items():
                families.add(f"nvml_{name}", _NVML[name], labels, value)
        return families.values()
