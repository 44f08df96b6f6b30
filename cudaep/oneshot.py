"""`run`: one call, on a session that is kept for the next."""

import threading
from collections.abc import Mapping
from typing import Any

from cudaep.errors import OutOfMemoryError
from cudaep.graph.paths import absolute
from cudaep.graph.read import GraphLike, identity
from cudaep.options import Options, default_device
from cudaep.runtime.process import refuse_if_forked
from cudaep.runtime.recent import Recent
from cudaep.session import Session

CACHED_SESSIONS = 4

# A session that is dropped closes when the last call on it returns.
_sessions: Recent[object, Session] = Recent(CACHED_SESSIONS)
_lock = threading.Lock()
_loading = threading.Lock()  # so that threads which miss together load one copy


def _kept(key: object) -> Session | None:
    with _lock:
        session = _sessions.get(key)
        if session is not None and session.model_changed():
            del _sessions.entries[key]  # now, since its successor may need its memory
            return None
        return session


def _session(graph: GraphLike, options: dict[str, Any]) -> Session:
    key: tuple[object, ...] = identity(graph), default_device()
    if options:
        checked = Options.of(options)
        key = key, checked, checked.data_folder and absolute(checked.data_folder)
    if session := _kept(key):
        return session
    with _loading:
        session = _kept(key) or Session(graph, **options)
        with _lock:
            return _sessions.put(key, session)


def run(graph: GraphLike, inputs: Mapping[str, Any], **options: Any) -> dict[str, Any]:
    """As `Session(graph, **options).run(inputs)`, with the sessions of the last few models kept."""
    refuse_if_forked()
    try:
        return _session(graph, options).run(inputs)
    except OutOfMemoryError:
        if len(_sessions.entries) == 0 or options.get("memory_limit") is not None:
            raise
    clear_sessions()  # what is kept only for speed must not stand in the way
    return _session(graph, options).run(inputs)


def clear_sessions() -> None:
    """Close the sessions that `run` keeps."""
    refuse_if_forked()
    with _lock:
        _sessions.entries.clear()
