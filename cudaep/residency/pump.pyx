# cython: cdivision=True
"""The loop that keeps a ring of pinned slots going round, in threads that need no GIL.

Fillings are numbered as they are submitted, and filling n uses slot n % slots. Readers take chunks in order. The first
to enter a filling waits for the slot's event. The last to leave the oldest one queues its copies and kernels and
records the event, and does so for the following ones that are complete. So the stream sees fillings in their order.
"""

cimport cython
from libc.stdint cimport int64_t, uintptr_t
from libcpp.deque cimport deque
from libcpp.vector cimport vector

from cudaep.device.lane cimport Lane
from cudaep.residency.reads cimport Chunk, Origin

from cudaep.errors import OutOfMemoryError

cdef extern from "<pthread.h>" nogil:
    ctypedef unsigned long pthread_t
    int pthread_create(pthread_t* thread, const void* attributes, void* (*body)(void*) noexcept nogil, void* argument)
    int pthread_join(pthread_t thread, void** result)

cdef extern from *:
    """
    #include <chrono>
    #include <condition_variable>
    #include <mutex>
    struct Monitor {
        std::mutex mutex;
        std::condition_variable_any signals[2];
        void lock() { mutex.lock(); }
        void unlock() { mutex.unlock(); }
        void wait(int signal) { signals[signal].wait(mutex); }
        void wait_for(int signal, double seconds) {
            signals[signal].wait_for(mutex, std::chrono::duration<double>(seconds));
        }
        void notify(int signal) { signals[signal].notify_all(); }
    };
    """
    cppclass Monitor nogil:
        void lock()
        void unlock()
        void wait(int signal)
        void wait_for(int signal, double seconds)
        void notify(int signal)

cdef enum:
    FOR_READERS
    FOR_OWNER

cdef enum Stage:
    SUBMITTED
    AWAITING_SLOT
    READING
    READ
    QUEUED


cdef cppclass Filling:
    vector[Chunk] chunks
    vector[int64_t] uploads  # target, source and bytes of each
    vector[vector[int64_t]] launches  # the lane's number for the step, and then its values
    size_t claimed, finished  # chunks
    Stage stage


cdef void run(void* pump) noexcept with gil:
    """Holding the GIL for a moment gives the thread a state, which an exception needs to travel in."""
    try:
        with nogil:
            (<Pump>pump).work()
    except BaseException as error:
        (<Pump>pump).fail(error)


cdef void* serve(void* pump) noexcept nogil:
    run(pump)
    return NULL


@cython.final
cdef class Pump:
    """One thread owns it, and must close it. Nobody waits for the GIL while holding the monitor."""

    cdef Lane lane
    cdef size_t slots, readers
    cdef int64_t chunk_bytes
    cdef dict origins
    cdef object error
    cdef vector[pthread_t] threads
    cdef Monitor monitor  # guards all that follows
    cdef deque[Filling] fillings  # whose addresses hold as it grows
    cdef size_t current  # the first filling with an unclaimed chunk
    cdef size_t queued  # fillings, from the first on
    cdef size_t awaited
    cdef size_t unread  # chunks
    cdef bint stopped
    cdef readonly int64_t direct_bytes

    def __init__(self, Lane lane not None, size_t readers, int64_t chunk_bytes):
        self.lane, self.slots, self.readers, self.chunk_bytes = lane, len(lane.events), readers, chunk_bytes
        self.origins = {}

    def submit(self, uintptr_t slot, reads, uploads, launches):
        """`slot` is the host's address of the next slot in turn."""
        cdef Filling filling
        cdef pthread_t thread
        for source, position, nbytes, place, count, stride, paged in reads:
            if source not in self.origins:
                self.origins[source] = Origin(source, True)
            origin = self.origins[source]
            target = <char*>slot + <size_t>place
            self.cut(filling.chunks, Chunk(<void*>origin, target, position, nbytes, count, stride, paged))
        filling.uploads = uploads
        filling.launches = launches
        filling.claimed = filling.finished = 0
        filling.stage = SUBMITTED
        self.monitor.lock()
        if self.current == self.fillings.size():
            self.monitor.notify(FOR_READERS)
        self.fillings.push_back(filling)
        self.unread += filling.chunks.size()
        cdef size_t wanted = min(self.readers, self.unread)
        self.monitor.unlock()
        while self.threads.size() < wanted:
            if pthread_create(&thread, NULL, serve, <void*>self) != 0:
                raise OutOfMemoryError("the host cannot start another thread to read weights.")
            self.threads.push_back(thread)

    @property
    def begun(self):
        """How many fillings readers have entered."""
        self.monitor.lock()
        cdef size_t count = self.entered()
        self.monitor.unlock()
        return count

    def keep(self, size_t count):
        """Withdraw the fillings past the first `count` that no reader has entered. Returns how many remain."""
        self.monitor.lock()
        count = max(count, self.entered())
        while self.fillings.size() > count:
            self.unread -= self.fillings.back().chunks.size()
            self.fillings.pop_back()
        count = self.fillings.size()
        self.monitor.unlock()
        return count

    def wait(self, size_t count, double seconds):
        """Until the work of the first `count` fillings is queued, for `seconds` at most. Returns for how many it is."""
        with nogil:
            self.monitor.lock()
            self.awaited = count
            if self.queued < count and not self.stopped:
                self.monitor.wait_for(FOR_OWNER, seconds)
            count = self.queued
            self.monitor.unlock()
        if self.error is not None:
            raise self.error
        return count

    def check_files(self):
        for origin in self.origins.values():
            origin.verify()

    def close(self):
        """Readers finish their chunk. What they have queued may still be running."""
        with nogil:
            self.stop()
            while not self.threads.empty():
                pthread_join(self.threads.back(), NULL)
                self.threads.pop_back()
        self.origins, self.error = {}, None

    cdef int cut(self, vector[Chunk]& chunks, Chunk rest) except -1:
        """A single run is cut at multiples of the chunk size in its file, so that no two chunks share a page."""
        cdef Chunk chunk
        while rest.count and rest.nbytes:
            chunk = rest
            if rest.stride:
                chunk.count = min(rest.count, max(1, self.chunk_bytes // rest.nbytes))
                rest.count -= chunk.count
                rest.position += chunk.count * rest.stride
            else:
                chunk.nbytes = min(rest.nbytes, self.chunk_bytes - rest.position % self.chunk_bytes)
                rest.nbytes -= chunk.nbytes
                rest.position += chunk.nbytes
            rest.target += chunk.count * chunk.nbytes
            chunks.push_back(chunk)
        return 0

    cdef size_t entered(self) noexcept nogil:
        return self.current + (self.current < self.fillings.size() and self.fillings[self.current].stage != SUBMITTED)

    cdef void stop(self) noexcept nogil:
        self.monitor.lock()
        self.stopped = True
        self.monitor.notify(FOR_READERS)
        self.monitor.notify(FOR_OWNER)
        self.monitor.unlock()

    cdef void fail(self, error) noexcept:
        if self.error is None:
            self.error = error
        self.stop()

    cdef int work(self) except -1 nogil:
        cdef Filling* filling
        cdef Chunk* chunk
        cdef size_t number
        cdef bint direct, oldest
        while True:
            self.monitor.lock()
            while not self.stopped and not self.can_advance():
                self.monitor.wait(FOR_READERS)
            if self.stopped:
                self.monitor.unlock()
                return 0
            number = self.current
            filling = &self.fillings[number]
            if filling.stage == SUBMITTED:
                filling.stage = AWAITING_SLOT
                self.monitor.unlock()
                if number >= self.slots:
                    self.lane.wait(number % self.slots)
                self.open(filling)
                continue
            chunk = &filling.chunks[filling.claimed]
            filling.claimed += 1
            self.current += filling.claimed == filling.chunks.size()
            self.monitor.unlock()

            direct = (<Origin>chunk.origin).read(chunk)

            self.monitor.lock()
            self.direct_bytes += direct * chunk.nbytes
            self.unread -= 1
            filling.finished += 1
            if filling.finished == filling.chunks.size():
                filling.stage = READ
            oldest = filling.stage == READ and number == self.queued
            self.monitor.unlock()
            while oldest:
                self.queue(filling, number % self.slots)
                number += 1
                filling = self.retire(filling)
                oldest = filling != NULL

    cdef bint can_advance(self) noexcept nogil:
        if self.current == self.fillings.size():
            return False
        if self.fillings[self.current].stage == SUBMITTED:
            return self.current < self.slots or self.fillings[self.current - self.slots].stage == QUEUED
        return self.fillings[self.current].stage == READING

    cdef int queue(self, Filling* filling, size_t slot) except -1 nogil:
        cdef size_t at
        for at in range(0, filling.uploads.size(), 3):
            self.lane.upload(filling.uploads[at], filling.uploads[at + 1], filling.uploads[at + 2])
        for at in range(filling.launches.size()):
            self.lane.launch(filling.launches[at][0], filling.launches[at].data() + 1, filling.launches[at].size() - 1)
        return self.lane.record(slot)

    cdef void open(self, Filling* filling) noexcept nogil:
        self.monitor.lock()
        filling.stage = READING
        self.monitor.notify(FOR_READERS)
        self.monitor.unlock()

    cdef Filling* retire(self, Filling* filling) noexcept nogil:
        """Returns the next filling if that is complete, and so the caller's to queue."""
        cdef Filling* following = NULL
        self.monitor.lock()
        filling.stage = QUEUED
        self.queued += 1
        if self.queued == self.awaited:
            self.monitor.notify(FOR_OWNER)
        if self.can_advance():
            self.monitor.notify(FOR_READERS)
        if self.queued < self.fillings.size() and self.fillings[self.queued].stage == READ:
            following = &self.fillings[self.queued]
        self.monitor.unlock()
        return following
