"""Calls that read or write the caller's device arrays."""

cimport cython
from libc.stdint cimport int64_t, uint64_t
from libcpp.vector cimport vector

from cudaep.device.dlpack cimport Borrowed
from cudaep.runtime.arguments cimport Arguments, way_of

from cudaep.memory.results import result_pool
from cudaep.runtime.arrays import DeviceArray
from cudaep.runtime.exportable import DEFAULT_STREAM
from cudaep.runtime.feeds import check_sharing, check_target
from cudaep.runtime.plans import CACHED_SHAPES
from cudaep.runtime.recent import Recent
from cudaep.runtime.route import Way

# A graph on the arrays' own addresses saves two transfers a call. It is captured once those have cost about as much.
LEAST_REPEATS = 32
cdef int REPEATS_FOR_A_STEP = 2


@cython.final
cdef class Checked:
    """What holds for all calls with one key, and where the latest ones had their small arrays."""

    cdef object shaped
    cdef bint is_loose
    cdef tuple ways
    cdef list fresh  # the outputs that need new arrays, and whose ways follow from where those lie
    cdef vector[int] small  # the caller's arrays that are staged, until their addresses have settled
    cdef vector[uint64_t] addresses
    cdef int64_t repeats, patience
    cdef tuple settled_ways

    def __init__(self, shaped, list ways, list fresh):
        linked = shaped.linked
        self.shaped, self.is_loose, self.ways, self.fresh = shaped, bool(linked.loose), tuple(ways), fresh
        self.small = [i for i, way in enumerate(ways) if way == Way.STAGED and i not in fresh and i not in linked.loose]
        self.addresses.resize(self.small.size())
        self.patience = LEAST_REPEATS + REPEATS_FOR_A_STEP * len(linked.plan.steps)

    cdef tuple ways_of(self, Arguments arguments):
        cdef size_t at
        for at in range(self.small.size()):
            address = arguments.usable_address(self.small[at])
            if address != self.addresses[at]:
                self.addresses[at], self.repeats, self.settled_ways = address, 0, None
        if self.settled_ways is None:
            self.repeats += 1
            if self.repeats <= self.patience:
                return self.ways
            ways = list(self.ways)
            for at in range(self.small.size()):
                ways[self.small[at]] = self.addresses[at] or Way.STAGED
            self.settled_ways = tuple(ways)
        return self.settled_ways


@cython.final
cdef class DeviceCalls:
    """Arrays are numbered as in `Shaped.arrays`, and `roles` names them in errors."""

    cdef object roles, device, plans, launcher, ordering, results, handle
    cdef object checked  # by key
    cdef list loose  # each way in which plans leave axes out of keys, latest first
    cdef tuple latest_key
    cdef Checked latest

    def __init__(self, roles, device, plans, launcher):
        self.roles, self.device, self.plans, self.launcher = roles, device, plans, launcher
        self.ordering, self.results, self.handle = launcher.ordering, result_pool(device), launcher.stream.handle
        self.checked, self.loose = Recent(CACHED_SHAPES), []

    def run(self, Arguments arguments not None, dict wanted not None, bint wants_all, caller, warming):
        cdef list arrays = arguments.arrays
        launcher, done = self.launcher, None
        if caller is not None:
            arguments.streams.add(caller)
            done = self.device.event()
        if arguments.any_shared:
            check_sharing(self.roles, arguments.shared_targets(), arrays)
        selection = None if wants_all else tuple(wanted.values())
        checked = self.recall(arguments, selection)
        if checked is None or (route := self.route(checked, arguments, done)) is None:
            route = self.route(self.check(arguments, wanted, selection), arguments, done)
            assert route is not None, "a route serves the shapes that it was made for"
        # Only now, since another thread may have queued a read of a fresh array's block just before it let go.
        self.ordering.follow(arguments.streams)
        for index, register in <list>route.staged:
            route.cells[register] = arrays[index].address
        for index in <list>route.strided_in:
            launcher.copier.restride(arrays[index], route.near[index], inward=True)
        launcher.launch(route, arrays, warming)
        for index in <list>route.strided_out:
            launcher.copier.restride(arrays[index], route.near[index], inward=False)
        outputs = {name: arguments.given[index] for name, index in wanted.items()}  # while the GPU works
        if done is not None:
            self.ordering.hand_over(caller, done, (arguments, route))
            arguments.note_pending(done)
        else:
            arguments.let_go()  # now, since it would otherwise delay the return
            launcher.wait()
            arguments.note_finished(self.handle)
        return outputs

    def clear(self):
        self.checked.entries.clear()
        self.latest = self.latest_key = None

    cdef Checked recall(self, Arguments arguments, selection):
        for loose in self.loose:
            key = arguments.key(loose, selection)
            if key == self.latest_key and loose is self.loose[0]:
                return self.latest
            if (checked := self.checked.get(key)) is not None:
                self.put_first(loose, key, checked)
                return checked
        return None

    cdef put_first(self, dict loose, tuple key, Checked checked):
        self.latest_key, self.latest = key, checked
        if not self.loose or loose is not self.loose[0]:
            self.loose = [loose] + [other for other in self.loose if other != loose]

    cdef route(self, Checked checked, Arguments arguments, done):
        """It puts the fresh arrays among the arguments. None if the loose axes have left what the route can serve."""
        ways = checked.ways_of(arguments)
        if checked.fresh:
            if done is None:
                arguments.streams.add(DEFAULT_STREAM)  # where earlier results, whose memory comes round again, were read
            followed = arguments.streams | {self.handle}
        for index in checked.fresh:
            shape, dtype, nbytes = checked.shaped.arrays[index]
            block = self.results.take(nbytes, followed)
            if done is not None:
                block.readers.add(self.handle)
            arguments.arrays[index] = block
            arguments.given[index] = DeviceArray(self.device, block, shape, dtype, done)
            if way := way_of(block.address, nbytes):
                ways = (*ways[:index], way, *ways[index + 1 :])
        route = self.launcher.route(checked.shaped, ways)
        return route if not checked.is_loose or route.stretch(arguments.arrays) else None

    cdef Checked check(self, Arguments arguments, dict wanted, selection):
        def to_host(feed):
            if not isinstance(feed, Borrowed):
                return feed
            self.ordering.follow(arguments.streams)
            return self.launcher.copier.to_host(feed)

        arrays, feeds, ways, twins = arguments.arrays, arguments.feeds, arguments.ways(), arguments.twins()
        inputs = len(feeds)
        shaped = self.plans.find(feeds, to_host, {index: twin - inputs for index, twin in twins.items()})
        for index in range(inputs, len(ways)):
            if ways[index] != Way.UNWANTED:
                check_target(self.roles[index], arrays[index], *shaped.arrays[index][:2])
        for index, twin in twins.items():
            if twin - inputs not in shaped.linked.plan.updated:
                ways[index], ways[twin] = way_of(arrays[index].address, arrays[index].nbytes), Way.STAGED
        fresh = [index for index in wanted.values() if ways[index] == Way.UNWANTED]
        for index in fresh:
            ways[index] = Way.STAGED
        checked = Checked(shaped, ways, fresh)
        if not self.plans.host_inputs:  # a key knows nothing of their values
            key = arguments.key(shaped.linked.loose, selection)
            self.put_first(shaped.linked.loose, key, self.checked.put(key, checked))
        return checked
