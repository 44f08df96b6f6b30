"""A session's options, checked."""

import dataclasses
import os
import re
import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from fractions import Fraction
from typing import Any, Literal, TypeAlias

from cudaep.errors import OptionError, did_you_mean, not_accepted

Progress: TypeAlias = Callable[[int, int], object] | bool

_CHOICES = {
    "capture": ("off", "preferred", "required"),
    "weight_load": ("off", "preferred", "required"),
    "weight_compression": ("off", "auto", "always"),
    "allocator": ("auto", "vmm", "plain"),
}
_AMOUNT = re.compile(r"([0-9]{1,30}(?:\.[0-9]{0,30})?|\.[0-9]{1,30})\s*(%|b?|bytes|([kmgt])(i?)b?)")
# As our own messages spell sizes. In "1,500 MiB" the comma could be a decimal one, so that is refused.
_GROUPED = re.compile(r"[1-9][0-9]{0,2}(,[0-9]{3})+(\.[^,]*|\s*(b|bytes)?)")


def default_device() -> str:
    return os.environ.get("CUDAEP_DEVICE") or "cuda:0"


def refuse_unknown(kind: str, given: Mapping[str, Any], record: Any) -> None:
    """Each name must be a field of the dataclass `record`."""
    names = [each.name for each in dataclasses.fields(record)]
    for name in given.keys() - names:
        advice = did_you_mean(name, names) or f" The {kind}s are {', '.join(names)}."
        raise OptionError(f"there is no {kind} {name!r}.{advice}")


@dataclass(frozen=True)
class Options:
    device: str = field(default_factory=default_device)
    memory_limit: int | str | None = None
    paging: bool = True
    host_memory_limit: int | str | None = None
    placement: Callable[[Any], Any] | None = None  # a residency.placement.Policy
    capture: Literal["off", "preferred", "required"] = "preferred"
    allocator: Literal["auto", "vmm", "plain"] = "auto"
    allow_tf32: bool = False
    host_fallback: bool = False
    data_folder: str | os.PathLike[str] | None = None
    weight_load: Literal["off", "preferred", "required"] = "preferred"
    weight_compression: Literal["off", "auto", "always"] = "auto"
    initializers: Mapping[str, Any] | None = field(default=None, compare=False)
    cancel: threading.Event | None = field(default=None, compare=False)
    progress: Progress = field(default=True, compare=False)

    @staticmethod
    def of(given: dict[str, Any]) -> "Options":
        refuse_unknown("option", given, Options)
        return Options(**{name: value for name, value in given.items() if value is not None})

    def __post_init__(self) -> None:
        for name, choices in _CHOICES.items():
            if getattr(self, name) not in choices:
                raise not_accepted(name, getattr(self, name), f"one of {choices}")
        for name, kind, wanted in (
            ("device", str, "'cuda:0', another 'cuda:N', or 'emulator'"),
            ("allow_tf32", bool, "True or False"),
            ("host_fallback", bool, "True or False"),
            ("paging", bool, "True or False"),
            ("data_folder", str | os.PathLike | None, "a path"),
            ("initializers", Mapping | None, "a dict of NumPy arrays by name"),
            ("cancel", threading.Event | None, "a threading.Event"),
        ):
            if not isinstance(getattr(self, name), kind):
                raise not_accepted(name, getattr(self, name), wanted)
        if not callable(self.progress) and not isinstance(self.progress, bool):
            raise not_accepted("progress", self.progress, "True, False, or a function")
        if not (self.placement is None or callable(self.placement)):
            raise not_accepted("placement", self.placement, "a function of a Demand")
        self.limit_bytes(1 << 40)  # refuses a bad size now, before any device is open
        self.host_limit_bytes(1 << 40)
        if self.placement is not None and not self.paging:
            raise OptionError("a placement policy has nothing to choose with paging=False. Leave one of them out.")

    def limit_bytes(self, total: int) -> int | None:
        return _bytes_of("memory_limit", self.memory_limit, total, least=1)

    def host_limit_bytes(self, total: int) -> int | None:
        return _bytes_of("host_memory_limit", self.host_memory_limit, total, least=0)


def _bytes_of(name: str, amount: int | str | None, total: int, least: int) -> int | None:
    """`total` is what a percentage is taken of. GB is 10^9 bytes, and GiB and a bare G are 2^30."""
    if amount is None:
        return None
    text = str(amount).strip().lower()
    found = _AMOUNT.fullmatch(text.replace(",", "") if _GROUPED.fullmatch(text) else text)
    if found is not None:
        number, unit, prefix, binary = found.groups()
        scale = Fraction(total, 100) if unit == "%" else Fraction(1)
        if prefix:
            scale *= (1024 if binary or unit == prefix else 1000) ** ("kmgt".index(prefix) + 1)
        if (nbytes := int(Fraction(number) * scale)) >= least and (unit != "%" or nbytes <= total):
            return nbytes
    advice = " Write it with no comma." * ("," in text)
    raise OptionError(
        f"{name}={amount!r} is not accepted: use bytes, a size like '8GiB', or a share like '50%'.{advice}"
    )
