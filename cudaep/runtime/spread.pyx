# cython: cdivision=True
"""A copy between host arrays, shared among threads, since one core copies at a sixth of the link's rate.

The threads never touch Python: handing work to one that does takes as long as copying a megabyte.
"""

cimport cython
from libc.stdint cimport int64_t, uintptr_t
from libc.string cimport memcpy
from libcpp.atomic cimport atomic
from libcpp.memory cimport make_shared, shared_ptr
from libcpp.mutex cimport mutex
from libcpp.vector cimport vector

cdef extern from "<pthread.h>" nogil:
    ctypedef unsigned long pthread_t
    int pthread_create(pthread_t* thread, const void* attributes, void* (*body)(void*) noexcept nogil, void* argument)
    int pthread_detach(pthread_t thread)
    int sched_yield()

cdef extern from "<semaphore.h>" nogil:
    ctypedef struct sem_t:
        pass
    int sem_init(sem_t* semaphore, int between_processes, unsigned value)
    int sem_wait(sem_t* semaphore)
    int sem_post(sem_t* semaphore)

cdef extern from *:
    """
    #include <string.h>
    #if defined(__SSE2__)
    #include <emmintrin.h>
    #endif
    // The device reads memory several times faster than lines that are dirty in some core's cache.
    static void copy_past_cache(char* aligned_target, const char* source, size_t nbytes) {
        size_t at = 0;
    #if defined(__SSE2__)
        for (; at + 64 <= nbytes; at += 64) {
            __m128i* line = (__m128i*)(aligned_target + at);
    #pragma GCC unroll 4
            for (int i = 0; i < 4; ++i) _mm_stream_si128(line + i, _mm_loadu_si128((const __m128i*)(source + at) + i));
        }
        _mm_sfence();
    #endif
        memcpy(aligned_target + at, source + at, nbytes - at);
    }
    """
    void copy_past_cache(char* aligned_target, const char* source, size_t nbytes) nogil
    enum:
        __ATOMIC_ACQUIRE
        __ATOMIC_RELEASE
    void __atomic_store_n(char* flag, char value, int order) nogil
    char __atomic_load_n(char* flag, int order) nogil

cdef enum:
    CHUNK_BYTES = 1 << 17


cdef cppclass Job:
    char* target
    const char* source
    int64_t nbytes
    bint for_device  # the target is pinned pages, which the device reads next
    atomic[int64_t] claimed  # chunks
    atomic[int] unwoken  # helpers
    vector[char] done  # for each chunk


cdef mutex lock
cdef shared_ptr[Job] latest  # an earlier job that a helper misses is finished by its owner
cdef sem_t wanted
cdef int helpers = 0
sem_init(&wanted, 0, 0)


cdef bint copy_chunk(Job* job) noexcept nogil:
    """False if all are claimed."""
    cdef int64_t chunk = job.claimed.fetch_add(1), start = chunk * CHUNK_BYTES
    if start >= job.nbytes:
        return False
    cdef size_t nbytes = min(job.nbytes - start, <int64_t>CHUNK_BYTES)
    if job.for_device:
        copy_past_cache(job.target + start, job.source + start, nbytes)
    else:
        memcpy(job.target + start, job.source + start, nbytes)
    __atomic_store_n(&job.done[chunk], 1, __ATOMIC_RELEASE)
    return True


cdef void wake_two(Job* job) noexcept nogil:
    """Waking is a system call, so the helpers share that too."""
    cdef int _
    for _ in range(2):
        if job.unwoken.fetch_sub(1) > 0:
            sem_post(&wanted)


cdef void* serve(void* _) noexcept nogil:
    cdef shared_ptr[Job] job
    while True:
        sem_wait(&wanted)
        lock.lock()
        job = latest
        lock.unlock()
        wake_two(job.get())
        while copy_chunk(job.get()):
            pass


cdef int64_t finish(Job* job, int64_t finished, int64_t least) noexcept nogil:
    while finished * CHUNK_BYTES < job.nbytes:
        if __atomic_load_n(&job.done[finished], __ATOMIC_ACQUIRE):
            finished += 1
        elif finished * CHUNK_BYTES >= least:
            break
        elif not copy_chunk(job):
            sched_yield()
    return finished


@cython.final
cdef class Spread:
    """It starts at once, and ends by the time that it is dropped. Both ranges must live until it ends."""

    cdef shared_ptr[Job] job
    cdef int64_t finished  # chunks, from the first on

    def __cinit__(self, uintptr_t target, uintptr_t source, int64_t nbytes, int threads, bint for_device):
        global helpers, latest
        cdef pthread_t thread
        self.job = make_shared[Job]()
        cdef Job* job = self.job.get()
        job.target, job.source, job.nbytes = <char*>target, <const char*>source, nbytes
        job.for_device = for_device
        job.done.resize((nbytes + CHUNK_BYTES - 1) // CHUNK_BYTES)
        while helpers < threads - 1 and pthread_create(&thread, NULL, serve, NULL) == 0:
            pthread_detach(thread)
            helpers += 1
        job.claimed.store(0)
        job.unwoken.store(min(threads - 1, helpers))
        if threads > 1:
            lock.lock()
            latest = self.job
            lock.unlock()
            wake_two(job)

    def __dealloc__(self):
        if self.job:
            with nogil:
                finish(self.job.get(), 0, self.job.get().nbytes)

    def through(self, int64_t least):
        """Joins in until at least the first `least` bytes are copied, or all. Returns how many are."""
        cdef Job* job = self.job.get()
        with nogil:
            self.finished = finish(job, self.finished, least)
        return min(self.finished * CHUNK_BYTES, job.nbytes)
