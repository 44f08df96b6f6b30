"""Queueing a call's steps: one by one the first time, and as a graph from then on."""

cimport cython

from contextlib import ExitStack

import numpy as np

from cudaep.errors import OutOfMemoryError
from cudaep.memory.arena import open_arena
from cudaep.memory.governor import Role
from cudaep.memory.pinned import pinned_pool
from cudaep.residency.holder import Holder
from cudaep.residency.workspace import Workspace
from cudaep.runtime.capture import Capturer
from cudaep.runtime.copier import Copier
from cudaep.runtime.ordering import Ordering
from cudaep.runtime.route import MAILBOX_BYTES, Route, Routes, Way, arena_offsets, least_arena_bytes


@cython.final
cdef class Launcher:
    """Owns the stream, the graphs, and the memory whose addresses the graphs hold."""

    cdef readonly object stream, ordering, copier, holder, capturer, fault, draws, routes, metrics, close
    cdef object _faults, _pinned, _arena, _workspace, _mailbox
    cdef bint _limited

    def __init__(self, device, account, loader, options, faults, metrics):
        self._faults, self.metrics = faults, metrics
        self.routes = Routes(metrics)
        self._pinned, self._limited = pinned_pool(device), account.limit is not None
        self.capturer = Capturer(options, metrics)
        with ExitStack() as undo:
            self.stream = stream = device.stream()
            undo.callback(stream.close)
            self.ordering, self.copier = Ordering(device, stream), Copier(device, stream, metrics)
            self._arena = open_arena(device, account, Role.ACTIVATIONS, options.allocator)
            undo.callback(self._arena.close, stream)
            self.holder = Holder(device, account, stream, loader, options)
            undo.callback(self.holder.close)
            self._workspace = Workspace(self._arena, stream, self.holder, self.routes.forget)
            self._mailbox = self.copier.pinned(MAILBOX_BYTES)
            undo.callback(self._mailbox.release)
            self.fault = self._mailbox.array[:8].data.cast("q")  # not 0 once a kernel has met a bad index
            self.draws = self._mailbox.array[8:16].data.cast("q")  # the random streams that kernels have started
            self.fault[0] = self.draws[0] = 0
            undo.callback(self.routes.entries.clear)
            undo.callback(self.ordering.wait)
            self.close = undo.pop_all().close

    def expect(self, shaped):
        """Loads a plan's weights, beside room for a call of these shapes, or refuses a limit that has none."""
        from_host = arena_offsets(shaped, (Way.HOST,) * len(shaped.arrays))[-1]
        try:
            shaped.linked.admit(*map(self._arena.rounded, (least_arena_bytes(shaped), from_host)))
        except OutOfMemoryError:
            if self._limited or not shaped.linked.plan.symbols:
                raise
            shaped.linked.admit()  # the shapes are a guess, and real calls may be far smaller

    def route(self, shaped, ways, signals=False):
        if self.holder.paging:
            self._workspace.review()
        self.routes.version += 1
        route = self.routes.get((shaped, ways, signals))
        if route is not None:
            return route
        offsets = arena_offsets(shaped, ways)
        arena = self._workspace.address(offsets[-1])
        return self.routes.put((shaped, ways, signals), Route(shaped, ways, signals, offsets, arena, self._mailbox))

    cpdef launch(self, route, list feeds, bint warming):
        """A route's first call launches its steps, and its second captures them."""
        if route.epoch != self.holder.epoch:
            self.metrics.invalidations += route.graph is not None
            route.graph, route.uncapturable = None, False
            route.epoch = route.linked.bind(route.registers)
        if self.holder.paging:
            self._workspace.count_run(route.arena_bytes)
        cdef dict mail = route.mail_in
        if mail and self.ordering.in_flight:
            self.wait()  # an earlier call may not have read its mail yet
        for index, letter in mail.items():
            letter[...] = feeds[index]
        for index, dtype in <list>route.uploads:
            self.copier.upload(route.near[index], np.asarray(feeds[index], dtype))
        if route.graph is None and route.launched:
            self._capture(route)
        if (graph := route.graph) is not None:
            graph.launch(self.stream, route.registers)
            self.metrics.replays += 1
        else:
            if warming:
                route.linked.variants.complete()
            route.linked.program.launch(self.stream, route.registers)
            route.launched = True
            self.metrics.launches += 1
            self.metrics.fallbacks += route.uncapturable
        self.metrics.htod_bytes += route.htod_bytes
        if warming and graph is None:
            self._capture(route)

    def fetch(self, shaped, route, feeds, warming):
        """Launches, waits, and gives the outputs whose way leads to the host."""
        arrays = self._lend(shaped, route) if route.loans else {}
        self.launch(route, feeds, warming)
        self.wait()
        for index in route.loans:
            if index not in arrays:
                arrays[index] = self.copier.download(np.empty(*shaped.arrays[index][:2]), route.near[index])
        for index, letter in route.mail_out.items():
            arrays[index] = letter.copy()
        return arrays

    cdef _lend(self, shaped, route):
        """Pinned arrays for the graph to write large outputs to. It skips those that are past the budget."""
        arrays = {}
        for index in route.loans:
            shape, dtype, nbytes = shaped.arrays[index]
            port = route.linked.ports[index]
            if loan := self._pinned.lend(shape, dtype):
                arrays[index] = loan[0]
                route.registers[port.far] = self.metrics.count_pinned(loan[1]).device_address
            route.registers[port.nbytes] = nbytes if loan else 0
        return arrays

    def upload(self, target, array):
        self.copier.upload(target, array)
        self.metrics.htod_bytes += array.nbytes

    cdef _capture(self, route):
        if self.capturer.wanted and not route.uncapturable:
            route.graph = self.capturer.capture(route.linked.program, route.registers)
            route.uncapturable = route.graph is None

    cpdef wait(self):
        self.ordering.wait()
        self.raise_fault()

    cpdef raise_fault(self):
        if report := self.fault[0]:
            self.fault[0] = 0
            raise self._faults.error(report)
