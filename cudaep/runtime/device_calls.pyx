"""Calls that read or write the caller's device arrays."""

cimport cython
from cpython.ref cimport PyObject
from libc.stdint cimport int64_t, uint64_t, uintptr_t
from libcpp.atomic cimport atomic
from libcpp.vector cimport vector

from cudaep.device.dlpack cimport Borrowed, Exchange, Tensor
from cudaep.runtime.arguments cimport Arguments, Collector, way_of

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
cdef int POLLS = 2_000_000  # up to a millisecond. The driver's wait then takes over, and notices errors


cdef bint signalled(atomic[int64_t]* signal) noexcept nogil:
    for _ in range(POLLS):
        if signal.load():
            return True
    return False


@cython.final
cdef class Checked:
    """What holds for all calls with one key, and where the latest ones had their small arrays."""

    cdef object shaped
    cdef bint is_loose, is_short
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
        self.is_short = linked.is_short
        self.addresses.resize(self.small.size())
        self.patience = LEAST_REPEATS + REPEATS_FOR_A_STEP * len(linked.plan.steps)

    cdef tuple ways_of(self, Arguments arguments):
        cdef size_t at
        for at in range(self.small.size()):
            address = arguments.usable_address(self.small[at])
            if address != self.addresses[at]:
                self.addresses[at], self.repeats, self.settled_ways = address, 0, None
        if not self.count_repeat():
            ways = list(self.ways)
            for at in range(self.small.size()):
                ways[self.small[at]] = self.addresses[at] or Way.STAGED
            self.settled_ways = tuple(ways)
        return self.ways if self.settled_ways is None else self.settled_ways

    cdef bint count_repeat(self) noexcept:
        """False if the addresses have now settled, and the call needs other ways."""
        self.repeats += 1
        return self.settled_ways is not None or self.repeats <= self.patience


cdef inline int64_t kind_of(const Tensor* tensor, bint read_only) noexcept:
    return <int64_t>tensor.ndim << 33 | <int64_t>tensor.lanes << 17 | read_only << 16 | tensor.code << 8 | tensor.bits


cdef bint is_described(const Tensor* tensor, bint read_only, const int64_t* words) noexcept:
    """Whether it is dense, with that address, kind and shape."""
    cdef int64_t count = 1
    cdef int axis
    if words[0] != <int64_t>(<uintptr_t>tensor.data + tensor.byte_offset) or words[1] != kind_of(tensor, read_only):
        return False
    for axis in reversed(range(tensor.ndim)):
        if tensor.shape[axis] != words[2 + axis]:
            return False
        if tensor.strides != NULL and tensor.shape[axis] > 1 and tensor.strides[axis] != count:
            return False
        count *= max(tensor.shape[axis], 1)
    return True


cdef bint is_described_view(Collector collector, given, const int64_t* words) except -1:
    """Of a tensor of the kind that the collector has just taken as a view. It spares making a `Borrowed` of it."""
    cdef Exchange* exchange = collector.borrower.exchange
    cdef Tensor tensor
    try:
        if collector.borrower.is_negated(given):
            return False
        exchange.view(<PyObject*>given, &tensor)
    except Exception:
        return False  # the full checks will name the cause
    same_device = tensor.device_type == collector.device_type and tensor.device_id == collector.device_id
    return same_device and is_described(&tensor, False, words)


@cython.final
cdef class Repetition:
    """A call on dense device arrays. If the next has the same addresses, types and shapes, so has all that follows."""

    cdef Checked checked
    cdef object launch, registers, selection
    cdef atomic[int64_t]* signal  # or NULL
    cdef object version, epoch  # of the launcher's routes, and of the weights
    cdef object producer_stream  # of this call's arrays, if one stream orders them all
    cdef dict wanted
    cdef list names
    cdef Arguments arguments  # it holds arrays only during a call
    cdef vector[int64_t] words  # of each array its address, kind and shape
    cdef vector[int] indices, partners, starts  # the arrays that were given, each one's twin input or -1, and its words

    cdef bint describe(self, Arguments arguments) except -1:
        """False if the call is not one that can be repeated."""
        cdef Borrowed array
        cdef int index, axis
        for index in range(len(arguments.given)):
            if arguments.given[index] is None:
                continue
            if type(arguments.arrays[index]) is not Borrowed or not (<Borrowed>arguments.arrays[index]).dense:
                return False
            array = arguments.arrays[index]
            self.indices.push_back(index)
            self.partners.push_back(arguments.slots[index].twin if index >= arguments.inputs else -1)
            self.starts.push_back(self.words.size())
            self.words.push_back(array.address)
            self.words.push_back(kind_of(array.tensor, array.read_only))
            for axis in range(array.tensor.ndim):
                self.words.push_back(array.tensor.shape[axis])
        self.arguments = Arguments.__new__(Arguments)
        self.arguments.inputs, self.arguments.slots, self.arguments.streams = arguments.inputs, arguments.slots, set()
        self.arguments.given, self.arguments.arrays = [None] * len(self.names), [None] * len(self.names)
        return True

    cdef bint take(self, Collector collector, dict inputs, dict out) except -1:
        """Fills the arguments, and tells whether they are as before."""
        cdef Arguments arguments = self.arguments
        cdef const int64_t* words
        cdef Borrowed array
        cdef size_t at
        cdef bint ordered = True
        if len(inputs) != arguments.inputs or <size_t>(len(inputs) + len(out)) != self.indices.size():
            return False
        collector.borrower.producer_stream = arguments.latest_stream = viewed_kind = None
        arguments.streams.clear()
        for at in range(self.indices.size()):
            index, partner, words = self.indices[at], self.partners[at], &self.words[self.starts[at]]
            given = (inputs if index < arguments.inputs else out).get(self.names[index])
            if given is None:
                return False
            arguments.given[index] = given
            if partner >= 0 and given is arguments.given[partner]:
                if words[1] != self.words[self.starts[partner] + 1]:  # the input was read-only, and `out` was not
                    return False
            elif type(given) is viewed_kind and viewed_kind is collector.borrower.kind:
                if not is_described_view(collector, given, words):
                    return False
            else:
                found = collector.take(index, given, index < arguments.inputs)
                if type(found) is not Borrowed:
                    return False
                arguments.arrays[index] = array = found
                if not is_described(array.tensor, array.read_only, words):
                    return False
                arguments.note_stream(index)
                ordered &= array.producer_stream is not None
                if array.viewed is given:
                    viewed_kind = type(given)
        single = ordered and len(arguments.streams) == 1
        self.producer_stream = (arguments.latest_stream or DEFAULT_STREAM) if single else None
        return True

    cdef int release(self) except -1:
        for index in self.indices:
            self.arguments.given[index] = self.arguments.arrays[index] = None
        return 0


@cython.final
cdef class DeviceCalls:
    """Arrays are numbered as in `Shaped.arrays`, and so are their `names`."""

    cdef Collector collector
    cdef list names
    cdef Repetition repetition  # of the latest call
    cdef object device, plans, launcher, routes, holder, stream, metrics, ordering, results, handle
    cdef object checked  # by key
    cdef list loose  # each way in which plans leave axes out of keys, latest first
    cdef tuple latest_key
    cdef Checked latest

    def __init__(self, list names, Collector collector not None, device, plans, launcher):
        self.names, self.collector, self.device, self.plans = names, collector, device, plans
        self.launcher, self.routes, self.holder = launcher, launcher.routes, launcher.holder
        self.stream, self.metrics = launcher.stream, launcher.metrics
        self.ordering, self.results, self.handle = launcher.ordering, result_pool(device), launcher.stream.handle
        self.checked, self.loose = Recent(CACHED_SHAPES), []

    def repeat(self, inputs, selection, out):
        cdef Repetition repetition = self.repetition
        if repetition is None or type(inputs) is not dict or type(out) is not dict:
            return None
        if selection is not None and type(selection) is not list or selection != repetition.selection:
            return None
        cdef Arguments arguments = repetition.arguments
        stream, self.repetition = self.stream, None
        try:
            if not repetition.take(self.collector, inputs, out):
                return None
            if repetition.version != self.routes.version or repetition.epoch != self.holder.epoch:
                return None
            if not repetition.checked.count_repeat():
                return None
            if repetition.checked.is_short and repetition.producer_stream is not None:
                # Asking whether that stream is idle would take over a microsecond.
                stream = self.ordering.borrowed(repetition.producer_stream)
            else:
                self.ordering.follow(arguments.streams)
            if repetition.signal != NULL:
                repetition.signal.store(0)
            repetition.launch(stream, repetition.registers)
            self.metrics.replays += 1
            outputs = self.finish(arguments, repetition.wanted, stream, repetition.signal)
        except BaseException:
            stream.wait()  # what was queued may use arrays that are about to go
            raise
        finally:
            repetition.release()
        self.repetition = repetition
        return outputs

    def run(self, Arguments arguments not None, dict wanted not None, bint wants_all, caller, warming):
        cdef list arrays = arguments.arrays
        launcher, done, self.repetition = self.launcher, None, None
        if caller is not None:
            arguments.streams.add(caller)
            done = self.device.event()
        if arguments.any_shared:
            check_sharing(self.collector.roles, arguments.shared_targets(), arrays)
        selection = None if wants_all else tuple(wanted.values())
        checked = self.recall(arguments, selection)
        if checked is None or (route := self.route(checked, arguments, done)) is None:
            checked = self.check(arguments, wanted, selection)
            route = self.route(checked, arguments, done)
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
        if done is not None:
            self.ordering.hand_over(caller, done, (arguments, route))
            arguments.note_pending(done)
            return {name: arguments.given[index] for name, index in wanted.items()}
        if checked.repeats > 2 and route.graph and not (checked.fresh or arguments.any_shared or self.holder.paging):
            self.expect_again(checked, route, arguments, wanted, wants_all)
        outputs = self.finish(arguments, wanted, self.stream, NULL)
        self.ordering.in_flight.clear()
        return outputs

    cdef dict finish(self, Arguments arguments, dict wanted, stream, atomic[int64_t]* signal):
        """It does what it can while the GPU works."""
        outputs = {name: arguments.given[index] for name, index in wanted.items()}
        arguments.let_go()
        cdef bint finished = False
        if signal != NULL:
            with nogil:
                finished = signalled(signal)
        if not finished:
            stream.wait()
        self.launcher.raise_fault()
        arguments.note_finished(self.handle)
        return outputs

    cdef expect_again(self, Checked checked, route, Arguments arguments, dict wanted, bint wants_all):
        cdef Repetition repetition = Repetition.__new__(Repetition)
        repetition.checked, repetition.launch, repetition.registers = checked, route.graph.launch, route.registers
        repetition.signal = <atomic[int64_t]*><uintptr_t>route.signal
        repetition.version, repetition.epoch = self.routes.version, route.epoch
        repetition.names, repetition.wanted = self.names, wanted
        repetition.selection = None if wants_all else list(wanted)
        if repetition.describe(arguments):
            self.repetition = repetition

    def clear(self):
        self.checked.entries.clear()
        self.latest = self.latest_key = self.repetition = None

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
        signals = checked.is_short and ways is checked.settled_ways and done is None and not checked.fresh
        route = self.launcher.route(checked.shaped, ways, signals)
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
                check_target(self.collector.roles[index], arrays[index], *shaped.arrays[index][:2])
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
