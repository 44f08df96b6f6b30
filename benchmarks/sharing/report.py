"""The results for several models as tables."""

from benchmarks.results import Record
from benchmarks.tables import table

MIB = 1 << 20
SLOWDOWN, SPEED_UP = 1.25, 8


def tables(results: Record) -> dict[str, str]:
    rate, traffic, evicted = results["link_bytes_per_second"], results["traffic"], results["evicted"]
    floor_ms = evicted["weight_bytes"] / rate * 1e3
    slowdown = evicted["ms"] / floor_ms
    first = {
        "weights, MiB": f"{evicted['weight_bytes'] / MIB:,.0f}",
        "over the link, ms": f"{floor_ms:.1f}",
        "first token, ms": f"{evicted['ms']:.1f}",
        f"ratio, at most {SLOWDOWN}": f"{slowdown:.2f}" + " (missed)" * (slowdown > SLOWDOWN),
    }
    if "ort_ms" in results:
        speed_up = results["ort_ms"] / evicted["ms"]
        first["ONNX Runtime, ms"] = f"{results['ort_ms']:,.0f}"
        first[f"speed-up, at least {SPEED_UP}"] = f"{speed_up:.1f}" + " (missed)" * (speed_up < SPEED_UP)
    served = {
        "requests": f"{traffic['requests']}",
        "wrong": f"{traffic['wrong']}",
        "seconds": f"{traffic['seconds']:.2f}",
        "median, ms": f"{traffic['median_ms']:.0f}",
        "slowest, ms": f"{traffic['slowest_ms']:.0f}",
        **{name: f"{traffic[name]}" for name in ("refills", "captures", "fallbacks")},
        "limit, MiB": f"{results['limit'] / MIB:,.0f}",
        "peak": f"{results['peak_device_bytes'] / MIB:,.0f}",
    }
    machine = (
        f"Measured on {results['date']} on an {results['machine']['card']}, whose link gave {rate / 1e9:.1f} GB/s."
    )
    return {
        "sharing-machine": machine + "".join(f" **FAILED: {failure}**" for failure in results["failures"]) + "\n",
        "sharing-traffic": table([served]),
        "sharing-evicted": table([first]),
    }
