"""`run`: one call, on a session that is kept for the next."""

import functools
import threading
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from cudaep.cancellation import cancellable
from cudaep.errors import CancelledError, OutOfMemoryError
from cudaep.graph.overrides import fingerprint
from cudaep.graph.paths import absolute
from cudaep.graph.read import GraphLike, identity
from cudaep.options import Options, default_device
from cudaep.runtime.process import refuse_if_forked
from cudaep.runtime.recent import Recent
from cudaep.session import Session

CACHED_SESSIONS = 4
_PLAIN = frozenset({str, int, bool, type(None)})  # options of these types mean the same on every call

# A session that is dropped closes when the last call on it returns.
_sessions: Recent[object, Session] = Recent(CACHED_SESSIONS)
_lock = threading.Lock()
_loading = threading.RLock()  # so that threads which miss together load one copy. A progress callback may enter again


def _kept(key: object) -> Session | None:
    with _lock:
        session = _sessions.get(key)
        if session is not None and session.model_changed():
            del _sessions.entries[key]  # now, since its successor may need its memory
            return None
        return session


def _lasting(options: dict[str, Any]) -> object:
    """What the options ask of a session, however they are spelled."""
    checked = Options.of(options)
    with cancellable(checked.cancel):  # even if there turns out to be nothing to load
        arrays = fingerprint(checked.initializers or {})
    folder = checked.data_folder and absolute(checked.data_folder)
    return tuple(vars(replace(checked, initializers=None, cancel=None, progress=True)).values()), folder, arrays


@functools.lru_cache(64, typed=True)
def _lasting_of_plain(_default_device: str, /, **options: Any) -> object:
    return _lasting(options)


def _run(graph: GraphLike, inputs: Mapping[str, Any], options: dict[str, Any]) -> dict[str, Any]:
    plain = _PLAIN.issuperset(map(type, options.values())) and "data_folder" not in options
    key = identity(graph), _lasting_of_plain(default_device(), **options) if plain else _lasting(options)
    if not (session := _kept(key)):
        with _loading:
            session = _kept(key) or Session(graph, **options)
            with _lock:
                _sessions.put(key, session)
    try:
        return session.run(inputs)
    except CancelledError:
        with _lock:  # its weights are still to load, and it would go on heeding this call's event
            _sessions.entries.pop(key, None)
        raise


def run(graph: GraphLike, inputs: Mapping[str, Any], **options: Any) -> dict[str, Any]:
    """As `Session(graph, **options).run(inputs)`, with the sessions of the last few models kept."""
    refuse_if_forked()
    try:
        return _run(graph, inputs, options)
    except OutOfMemoryError:
        if len(_sessions.entries) == 0 or options.get("memory_limit") is not None:
            raise
    clear_sessions()  # what is kept only for speed must not stand in the way
    return _run(graph, inputs, options)


def clear_sessions() -> None:
    """Close the sessions that `run` keeps."""
    refuse_if_forked()
    with _lock:
        _sessions.entries.clear()
