"""`Profile`: the time of each step, beside its work."""

import dataclasses
import re
import statistics
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from cudaep.observe.timed import Item, Run
from cudaep.observe.work import Work

_LAST_NODE = re.compile(r", ending at (['\"]).*?\1(?=; then |$)")
_SHOWN = 40


@dataclass(frozen=True)
class ProfiledStep:
    """`microseconds`, `bytes` and `flops` are for one of its `calls`."""

    session: str
    label: str
    kernel: str
    calls: float
    microseconds: float
    bytes: int
    flops: int

    @property
    def total_microseconds(self) -> float:
        return self.calls * self.microseconds

    @property
    def bytes_per_second(self) -> float:
        return self.bytes / self.microseconds * 1e6 if self.microseconds else 0.0

    @property
    def flops_per_second(self) -> float:
        return self.flops / self.microseconds * 1e6 if self.microseconds else 0.0


@dataclass(frozen=True)
class Profile:
    """`steps` are in the order in which they first ran. Waits for streamed weights are among them."""

    steps: tuple[ProfiledStep, ...]

    @staticmethod
    def of(launches: Sequence[tuple[str, Run]], runs: int) -> "Profile":
        times: dict[tuple[str, Item, Work], list[tuple[bool, int]]] = defaultdict(list)
        for session, run in launches:
            for item, start, stop, work in run.timings():
                if item.lane != "copy":
                    times[session, item, work].append((run.replayed, stop - start))
        steps = []
        for (session, item, work), seen in times.items():
            # A step that is launched by itself also waits for the host.
            best = [nanoseconds for replayed, nanoseconds in seen if replayed] or [each for _, each in seen]
            microseconds = statistics.median(best) / 1000
            steps.append(ProfiledStep(session, item.label, item.kernel, len(seen) / runs, microseconds, *work))
        return Profile(tuple(steps))

    @property
    def microseconds(self) -> float:
        return sum(step.total_microseconds for step in self.steps)

    def grouped(self) -> list[ProfiledStep]:
        """With the steps that differ only in their nodes' names as one, as in a model's layers. The costliest first."""
        groups: dict[object, list[ProfiledStep]] = defaultdict(list)
        for step in self.steps:
            groups[step.session, _LAST_NODE.sub("", step.label), step.kernel, step.bytes, step.flops].append(step)
        merged = []
        for first, *others in groups.values():
            calls = first.calls + sum(step.calls for step in others)
            total = first.total_microseconds + sum(step.total_microseconds for step in others)
            label = _LAST_NODE.sub("", first.label) if others else first.label
            merged.append(dataclasses.replace(first, label=label, calls=calls, microseconds=total / calls))
        return sorted(merged, key=lambda step: -step.total_microseconds)

    def as_dict(self) -> dict[str, Any]:
        return {"microseconds": self.microseconds, "steps": [dataclasses.asdict(step) for step in self.steps]}

    def __str__(self) -> str:
        total, groups = self.microseconds, self.grouped()
        lines = [f"{'share':>6} {'calls':>6} {'µs each':>10} {'MB':>8} {'GB/s':>7} {'TFLOP/s':>8}  {'kernel':17} step"]
        for step in groups[:_SHOWN]:
            flops = f"{step.flops_per_second / 1e12:.1f}" if step.flops else ""
            lines.append(
                f"{step.total_microseconds / (total or 1):6.1%} {step.calls:6g} {step.microseconds:10,.1f} "
                f"{step.bytes / 1e6:8.2f} {step.bytes_per_second / 1e9:7.0f} {flops:>8}  {step.kernel:17} {step.label}"
            )
        if rest := groups[_SHOWN:]:
            lines.append(f"{sum(step.total_microseconds for step in rest) / (total or 1):6.1%} in {len(rest)} others")
        return "\n".join([*lines, f"{total:,.1f} µs in {sum(step.calls for step in self.steps):g} steps."])
