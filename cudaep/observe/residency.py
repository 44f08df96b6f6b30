"""Where a session's memory is, as metrics and as text."""

import dataclasses
from contextlib import suppress
from typing import Any, TypeVar

from cudaep.device.interface import Device
from cudaep.errors import DeviceError
from cudaep.kernels.packing import Packed
from cudaep.memory.governor import Account, Tier
from cudaep.observe.metrics import Metrics
from cudaep.residency.holder import Holder
from cudaep.residency.placement import Demand, Place, Placement
from cudaep.units import spelled

M = TypeVar("M", bound=Metrics)


def _packed(placement: Placement) -> list[Packed]:
    return [weight for weight in placement.places if isinstance(weight, Packed)]


def measured(counted: M, device: Device, account: Account, holder: Holder) -> M:
    """A copy of the counters, with all that is not counted on the way."""
    placement = holder.placement
    kept, streamed, mapped, disk = map(placement.nbytes, (Place.KEEP, Place.STREAM, Place.MAP, Place.DISK))
    held, packed = kept + streamed + mapped + disk, _packed(placement)
    moved, streaming_ns, waited_ns = holder.stopwatch.totals()
    overhead = None
    with suppress(DeviceError):  # NVML does not serve every platform, and the other figures do not need it
        overhead = device.used_bytes() - account.governor.held(Tier.DEVICE)
    figures: dict[str, Any] = {
        "resident_bytes": kept - (absent := holder.store.absent_bytes),
        "absent_bytes": absent,
        "shared_bytes": 0 if account.asleep else holder.store.heaps.shared_bytes,
        "refills": holder.refills,
        "streamed_bytes": streamed,
        "mapped_bytes": mapped,
        "disk_bytes": disk,
        "packed_bytes": sum(weight.nbytes for weight in packed),
        "compression_ratio": (held + sum(w.dense_bytes - w.nbytes for w in packed)) / held if packed else 1.0,
        "ring_bytes": placement.ring_bytes,
        "pinned_weight_bytes": holder.store.copies.nbytes,
        "byte_hit_rate": kept / (kept + streamed + disk) if streamed or disk else 1.0,
        "evicted_bytes": holder.store.evicted_bytes,
        "moves": holder.moves,
        "link_bytes_per_second": moved * 10**9 // max(streaming_ns, 1),
        "weight_wait_microseconds": waited_ns // 1000,
        "device_bytes": account.charged(),
        "peak_device_bytes": account.peak,
        "overhead_bytes": overhead,
        "htod_bytes": counted.htod_bytes + holder.store.htod_bytes + moved,
    }
    return dataclasses.replace(counted, **figures, **holder.loader.counts())


def explain_placement(demand: Demand, placement: Placement) -> list[str]:
    """A line for each weight, in order of use."""
    return [
        f"  {placement.places[weight].value:7}{spelled(weight.nbytes):>16}  {uses[0].name}: "
        f"{placement.reasons.get(weight, 'the placement policy says so')}."
        for weight, uses in demand.uses.items()
        if weight in placement.places
    ]


def _explain_packing(metrics: Metrics, holder: Holder) -> str:
    packer, packed = holder.loader.packer, _packed(holder.placement)
    if not packed:
        return f"Packing: none, since {packer.why_not if packer else 'no plan asked for it'}."
    dense = sum(weight.dense_bytes for weight in packed)
    bits = 8 * metrics.packed_bytes / sum(weight.planes.rows * weight.planes.columns for weight in packed)
    return (
        f"Packing: {len(packed)} matrices of {spelled(dense)} take {spelled(metrics.packed_bytes)}, which is "
        f"{bits:.2f} bits an element. The ratio over all weights is {metrics.compression_ratio:.2f}."
    )


def explain_weights(owner: str, metrics: Metrics, holder: Holder) -> list[str]:
    holds = f"The {owner} holds {spelled(metrics.device_bytes)}."
    if metrics.overhead_bytes:
        holds += f" The driver counts {spelled(metrics.overhead_bytes)} beside all that cudaep holds."
    if metrics.shared_bytes:
        holds += f" It shares {spelled(metrics.shared_bytes)} with other sessions of the same file."
    if metrics.absent_bytes:
        holds += f" Another {spelled(metrics.absent_bytes)} of weights are evicted, and the next call brings them back."
    loading = _explain_packing(metrics, holder), *holder.loader.explain()
    if not holder.paging:
        return [f"Weights: {spelled(metrics.resident_bytes)}, all resident. {holds}", *loading]
    return [
        f"Weights: {spelled(metrics.resident_bytes)} kept, {spelled(metrics.mapped_bytes)} mapped, and "
        f"{spelled(metrics.streamed_bytes)} from pinned memory and {spelled(metrics.disk_bytes)} from disk "
        f"through a ring of {spelled(metrics.ring_bytes)}. {holds}",
        *explain_placement(holder.demand, holder.placement),
        f"Streaming: {metrics.link_bytes_per_second / 1e9:.1f} GB/s, and steps have waited "
        f"{metrics.weight_wait_microseconds / 1000:,.1f} ms for weights. Placement has changed {metrics.moves} times.",
        *loading,
    ]
