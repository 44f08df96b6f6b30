"""One form for every comparison with a peer, whichever benchmark made it."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from benchmarks.loading.report import NAMES
from benchmarks.results import PLAIN_PEERS, Record
from benchmarks.rows import DECODER_KINDS, Row
from benchmarks.tables import table

NUMPY_PEERS = ("ort-numpy", "ort-numpy-tuned")
NUMPY_WAYS = ("cudaep-numpy", "cudaep.run", "cudaep-layer", "cudaep-command")
# The measured rate that bounds each precision, and how many such products one of its own takes.
ARITHMETIC = {"fp32": ("half", 3), "tf32": ("tf32", 1), "int8": ("int8", 1)}


def number(value: float | None, form: str = "") -> str:
    return "-" if value is None else format(value, form)


def times(ratio: float | None) -> str:
    return "-" if ratio is None else f"{ratio:.2f}x"


def milliseconds(ms: float | None) -> str:
    return number(ms, ".3f" if (ms or 0) < 10 else ",.1f")


@dataclass(frozen=True)
class Line:
    name: str
    ms: float | None
    peer: str
    peer_ms: float | None
    target: float | None = None  # a speed-up
    target_ms: float | None = None
    floors: Mapping[str, float] = field(default_factory=dict)  # the least time that each of the card's limits allows
    metrics: Mapping[str, int] = field(default_factory=dict)
    errors: tuple[float | None, float | None] | None = None  # ours and ONNX Runtime's
    failed: bool = False

    @property
    def ratio(self) -> float | None:
        return self.peer_ms / self.ms if self.ms and self.peer_ms else None

    @property
    def missed(self) -> bool:
        if self.target_ms and self.ms:
            return self.ms > self.target_ms
        return bool(self.ratio and self.target and self.ratio < self.target)

    @property
    def share(self) -> str:
        """Of the limit that allows the least."""
        limit = max(self.floors, key=self.floors.__getitem__, default=None)
        return f"{self.floors[limit] / self.ms:.0%} {limit}" if limit and self.ms else "-"

    def cells(self) -> dict[str, str]:
        target = f"{self.target_ms:.0f} ms" if self.target_ms else times(self.target)
        errors = {"error, ORT's": ", ".join(number(each, ".1e") for each in self.errors)} if self.errors else {}
        return {
            "row": self.name + " **FAILED**" * self.failed,
            "ms": milliseconds(self.ms),
            "peer": self.peer,
            "its ms": milliseconds(self.peer_ms),
            "speed-up": times(self.ratio),
            "target": target + " **missed**" * self.missed,
            "share of limit": self.share,
            **errors,
            **counters(self),
        }


def counters(*lines: Line) -> dict[str, str]:
    """Their sums, over the lines that have them."""
    counts = {
        name: [line.metrics[name] for line in lines if name in line.metrics] for name in ("captures", "fallbacks")
    }
    return {name: number(sum(own) if own else None) for name, own in counts.items()}


def tabulated(lines: Iterable[Line]) -> str:
    return table(line.cells() for line in lines)


def label(row: Row) -> str:
    kind = {"forward": "", "call": "", "requests": " up to"}.get(row.kind, f" {row.kind}")
    return f"{row.model}{kind} {'x'.join(map(str, row.shape))}{' TF32' * row.tf32}"


def _peer_name(way: str, figures: Record) -> str:
    if set_up := figures.get("set_up"):
        return f"ORT: {set_up}"
    return "torch.compile" if way == "torch-compile" else f"ORT: {', '.join(way.split('-')[1:])}"


def _floors(row: Row, work: Record | None, limits: Record) -> dict[str, float]:
    if not work or not limits:
        return {}
    rate, products = ARITHMETIC.get(row.precision, ("half", 1))
    seconds = {"bandwidth": work["bytes"] / limits["bandwidth"], "arithmetic": work["flops"] * products / limits[rate]}
    return {limit: 1e3 * each for limit, each in seconds.items()}


def of_way(row: Row, engines: Record, limits: Record, way: str, peers: Sequence[str] = ()) -> Line:
    """Against the fastest of `peers`. By default those are all, but a NumPy call meets only NumPy calls."""
    if not peers:
        on_host = way in NUMPY_WAYS and row.kind not in DECODER_KINDS
        peers = NUMPY_PEERS if on_host else [name for name in engines if not name.startswith("cudaep")]
    timed = [peer for peer in peers if "ms" in engines.get(peer, {})]
    best, ours = min(timed, key=lambda peer: engines[peer]["ms"], default=""), engines.get(way, {})
    plain = next((engines[peer] for peer in PLAIN_PEERS if peer in engines), {})
    packed = way == "cudaep-packed"
    return Line(
        label(row) + (", packed" if packed else ", raw" if "cudaep-packed" in engines else ""),
        ours.get("ms"),
        _peer_name(best, engines[best]) if best else "-",
        engines[best]["ms"] if best else None,
        row.packed_target if packed else row.target,
        floors=_floors(row, ours.get("work") or engines.get("cudaep", {}).get("work"), limits),
        metrics=ours.get("metrics", {}),
        errors=(ours.get("error"), plain.get("error")),
        failed=not ours or any("failure" in engine for engine in engines.values()),
    )


def of_row(row: Row, engines: Record, limits: Record) -> Iterator[Line]:
    yield of_way(row, engines, limits, "cudaep-numpy" if row.kind == "requests" else "cudaep")
    if "cudaep-packed" in engines:
        yield of_way(row, engines, limits, "cudaep-packed")


def of_loading(results: Record, limits: Record) -> Iterator[Line]:
    for row in results["loading"]:
        ms, peer_ms = (
            each if isinstance(each, float) else None for each in map(row["ms"].get, (row["ours"], row["peer"]))
        )
        floors = {"link": 1e3 * results["bytes"] / limits["link"]} if limits else {}
        if "disk" in row["name"] and peer_ms:
            floors = {"disk": peer_ms}
        peer = NAMES.get(row["peer"], row["peer"])
        yield Line(row["name"], ms, peer, peer_ms, row["target"], None, floors, row.get("metrics", {}), failed=not ms)


def of_paging(results: Record, limits: Record) -> Iterator[Line]:
    for point in results.get("headline", ()):
        target, form = point.get("target_ms"), "raw" if point["compression"] == "off" else "packed"
        floors = {"link": 1e3 * point["streamed_bytes"] / results["link_bytes_per_second"]}
        if limits:  # a token reads all that is packed, and only one row of the embedding table
            floors["bandwidth"] = 1e3 * point["packed_bytes"] / limits["bandwidth"]
        yield Line(
            f"one token under {point['limit'] >> 30} GiB, {form}",
            point["ms"],
            "Accelerate" if "accelerate_ms" in point else "-",
            point.get("accelerate_ms"),
            target_ms=target,
            floors=floors,
            metrics=point,
            failed=bool(point["failures"]),
        )
