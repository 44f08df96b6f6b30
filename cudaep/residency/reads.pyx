# cython: cdivision=True
"""Reading a source without the GIL: past the page cache for what is not in it, and through it for what is."""

from cpython.buffer cimport PyBUF_WRITE
from cpython.memoryview cimport PyMemoryView_FromMemory
from libc.errno cimport EINTR, errno
from libc.stdint cimport int64_t
from posix.fcntl cimport O_CLOEXEC, O_DIRECT, O_RDONLY, POSIX_FADV_WILLNEED, open as open_path, posix_fadvise
from posix.mman cimport MAP_FAILED, MAP_SHARED, PROT_READ, mincore, mmap, munmap
from posix.unistd cimport close, pread

from cudaep.graph.files import File

cdef enum:
    PAGE = 4096
    SAMPLED_PAGES = 16


cdef int64_t read_fully(int descriptor, char* target, int64_t position, int64_t least, int64_t most) noexcept nogil:
    """Returns how many bytes came: fewer than `least` at an error or at the file's end."""
    cdef int64_t done = 0, count
    while done < least:
        count = pread(descriptor, target + done, most - done, position + done)
        if count > 0:
            done += count
        elif count == 0 or errno != EINTR:
            break
    return done


cdef class Origin:
    """A source, for any number of threads. Whoever has read a file asks it to `verify` that it did not change."""

    def __cinit__(self, source, bint may_bypass_cache):
        self.source, self.buffered, self.direct = source, -1, -1
        if not isinstance(source, File):
            return
        self.buffered, self.size = source.descriptor(), source.size
        if may_bypass_cache:
            # The mapping is never touched: it is only how the page cache is asked.
            mapping = mmap(NULL, self.size, PROT_READ, MAP_SHARED, self.buffered, 0)
            if mapping != MAP_FAILED:
                self.mapping = <char*>mapping
                # By descriptor, since the path may lead to another file by now. Some file systems refuse.
                self.direct = open_path(b"/proc/self/fd/%d" % self.buffered, O_RDONLY | O_DIRECT | O_CLOEXEC)

    def __dealloc__(self):
        if self.direct >= 0:
            close(self.direct)
        if self.mapping != NULL:
            munmap(self.mapping, self.size)

    def verify(self):
        if self.buffered >= 0:
            self.source.verify()

    cdef int read(self, const Chunk* chunk) except -1 nogil:
        """Returns whether it went past the page cache."""
        cdef int64_t run, position, nbytes = chunk.nbytes
        if chunk.paged and self.direct >= 0 and not self.is_cached(chunk) and self.read_directly(chunk):
            return True
        for run in range(chunk.count):
            target, position = chunk.target + run * nbytes, chunk.position + run * chunk.stride
            if self.buffered < 0 or read_fully(self.buffered, target, position, nbytes, nbytes) < nbytes:
                self.read_slowly(target, position, nbytes)
        return False

    cdef bint is_cached(self, const Chunk* chunk) noexcept nogil:
        """By a sample from its middle, since the cache holds files in long runs."""
        cdef unsigned char pages[SAMPLED_PAGES]
        cdef int64_t start = (chunk.position + chunk.nbytes // 2) // PAGE * PAGE
        cdef int64_t count = min(<int64_t>SAMPLED_PAGES, (chunk.position + chunk.nbytes - start + PAGE - 1) // PAGE)
        if mincore(self.mapping + start, count * PAGE, pages) != 0:
            return True
        return pages[0] & pages[count // 2] & pages[count - 1] & 1

    cdef bint read_directly(self, const Chunk* chunk) noexcept nogil:
        cdef int64_t before = chunk.position % PAGE, least = before + chunk.nbytes
        cdef int64_t most = (least + PAGE - 1) // PAGE * PAGE
        return read_fully(self.direct, chunk.target - before, chunk.position - before, least, most) >= least

    cdef int read_slowly(self, char* target, int64_t position, int64_t nbytes) except -1 with gil:
        """For what is no file, and after a failure, which the file then puts into words."""
        self.source.read_into(PyMemoryView_FromMemory(target, nbytes, PyBUF_WRITE), position)
        return 0


def ask_ahead(reads):
    """Has the disk begin on those that are not in the page cache. Their middle run stands for all."""
    cdef Chunk middle
    cdef Origin origin
    cdef int64_t position, nbytes, count, stride, run
    origins = {}
    for source, position, nbytes, _, count, stride, _ in reads:
        if source not in origins:
            origins[source] = Origin(source, True)
        origin = origins[source]
        middle = Chunk(NULL, NULL, position + count // 2 * stride, nbytes, 1, 0, False)
        if origin.mapping != NULL and not origin.is_cached(&middle):
            for run in range(count):
                posix_fadvise(origin.buffered, position + run * stride, nbytes, POSIX_FADV_WILLNEED)


def read_into(reads, unsigned char[::1] slot):
    """In this thread, and through the page cache."""
    cdef Chunk chunk
    cdef Origin origin
    origins = {source: Origin(source, False) for source in {read.source for read in reads}}
    for source, position, nbytes, place, count, stride, _ in reads:
        if place + count * nbytes > slot.shape[0]:
            raise ValueError(f"a slot of {slot.shape[0]} bytes is too small")
        origin = origins[source]
        chunk = Chunk(NULL, <char*>&slot[place], position, nbytes, count, stride, False)
        with nogil:
            origin.read(&chunk)
    for origin in origins.values():
        origin.verify()
