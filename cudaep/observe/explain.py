"""How a session runs its model, and why, as text."""

from collections.abc import Sequence

from cudaep.device.interface import Device
from cudaep.observe.metrics import Metrics
from cudaep.options import Options
from cudaep.plan.plan import Plan
from cudaep.plan.sizes import hint, spell
from cudaep.plan.steps import Step, switch_of
from cudaep.units import spelled


def _step(step: Step) -> str:
    return step.label + (" (for other sizes)" if hint(switch_of(step)) == 0 else "")  # type: ignore[arg-type]


def explain_plan(plan: Plan) -> list[str]:
    sizes = ", ".join(f"{spell(symbol)} = {hint(symbol)}" for symbol in plan.symbols)
    return [
        f"Plan made for {sizes or 'fixed shapes'}, with {spelled(hint(plan.scratch_bytes))} of scratch there.",
        f"It serves all shapes with: {'; '.join(map(str, plan.guards))}." if plan.guards else "It has no guards.",
        *(f"{index:5}  {_step(step)}" for index, step in enumerate(plan.steps, 1)),
    ]


def _explain_segments(segments: Sequence[tuple[Plan, Sequence[str]]]) -> list[str]:
    shown = [(plan, reasons) for plan, reasons in segments if plan.steps or reasons]
    lines = [f"Seams: {sum(bool(reasons) for _, reasons in shown)}. Each segment between them is a graph of its own."]
    for number, (plan, reasons) in enumerate(shown, 1):
        lines += [f"Segment {number}:", *explain_plan(plan)] if plan.steps else []
        lines += [f"Seam at {reason}" for reason in reasons]
    return lines


def explain(
    device: Device,
    options: Options,
    plans: Sequence[Plan],
    metrics: Metrics,
    host_inputs: Sequence[str],
    fallback_reasons: Sequence[str],
    weights: Sequence[str],
    segments: Sequence[tuple[Plan, Sequence[str]]] = (),
) -> str:
    """`plans` ends with the one that was chosen last. `segments` are the latest call's, with why a seam follows."""
    lines = [
        f"Device: {device.name} ({device.description}).",
        *weights,
        "Graphs: none, since capture='off'."
        if options.capture == "off"
        else f"Graphs: {metrics.captures} captured and {metrics.replays} replays. {metrics.launches} calls were "
        f"launched step by step: {metrics.launches - metrics.fallbacks} as the first with their shapes, or with the "
        "addresses of their large device arrays.",
        *(f"Not captured: {reason}" for reason in fallback_reasons),
        *(f"The host reads input {name!r} on each call, since shapes depend on its values." for name in host_inputs),
    ]
    if segments:
        return "\n".join([*lines, f"Plans: {metrics.plans} made.", *_explain_segments(segments)])
    lines.append(f"Plans: {len(plans)} kept of {metrics.plans} made.")
    return "\n".join(lines + (explain_plan(plans[-1]) if plans else ["The first call makes one, from its inputs."]))
