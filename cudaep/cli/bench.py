"""`cudaep bench`."""

import argparse
from typing import Any

from cudaep.cli.inputs import inputs_of
from cudaep.cli.models import locate, options_of
from cudaep.cli.output import OK, as_json, note, print_lines, print_table, writable
from cudaep.cli.run import flattened
from cudaep.cli.timing import time_calls, timed
from cudaep.observe.trace import traced
from cudaep.session import Session
from cudaep.units import duration, size

TRACED_CALLS = 5


def _bits(outputs: dict[str, Any]) -> list[bytes]:
    return [array.tobytes() for array in flattened(outputs).values()]


def command(arguments: argparse.Namespace) -> int:
    trace_path, report_path = writable(arguments.trace, ".json"), writable(arguments.report, ".html", ".htm")
    path = locate(arguments)
    session, load = timed(lambda: Session(path, **options_of(arguments)))
    with session:
        inputs = inputs_of(arguments, session)
        first, last, timing = time_calls(lambda: session.run(inputs), load, arguments.seconds, "cudaep")
        metrics, device, profile = session.metrics(), session._holder.device, None
        if arguments.profile or trace_path or report_path:
            trace = traced(session, inputs, TRACED_CALLS)
            profile = trace.profile(TRACED_CALLS) if arguments.profile else None
            if trace_path:
                trace.save(trace_path)
                note(f"Wrote {trace_path}. Open it at ui.perfetto.dev.")
            if report_path:
                trace.report(session, report_path, TRACED_CALLS)
                note(f"Wrote {report_path}.")
    repeatable = _bits(first) == _bits(last)
    if arguments.json:
        result = {"model": session.name, "device": device.description, **timing.as_dict()}
        extras = {"repeatable": repeatable, "metrics": metrics.as_dict(), "profile": profile and profile.as_dict()}
        print(as_json(result | extras))
        return OK
    elsewhere = metrics.streamed_bytes + metrics.mapped_bytes + metrics.disk_bytes
    tail = f"p90 {duration(timing.p90)}, p99 {duration(timing.p99)}, {timing.calls:,} calls"
    paged = f", and {size(elsewhere)} of weights on the host" if elsewhere else ""
    print_table([
        ("model", f"{session.name}, on {device.name} ({device.description})"),
        ("load", duration(timing.load)),
        ("first call", f"{duration(timing.first_call)}, with {metrics.kernels_compiled} kernels to compile"),
        ("a call", f"{duration(timing.median)} ({tail})"),
        ("graphs", f"{metrics.captures} captured, {metrics.replays:,} replays, {metrics.fallbacks:,} fallbacks"),
        ("memory", f"{size(metrics.peak_device_bytes)} at most{paged}"),
        ("answers", f"the first and the last are {'the same, bit for bit' if repeatable else 'different'}"),
    ])  # fmt: skip
    if profile:
        print_lines(f"\n{profile}")
    return OK
