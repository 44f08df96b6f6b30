"""A CUDA graph: how it is recorded, and how it is replayed with some arguments and grids changed."""

cimport cython
from cuda.bindings cimport cydriver
from libc.stdint cimport INT32_MAX, int64_t
from libc.string cimport memset

from cudaep.device.cuda.context cimport Context, check
from cudaep.device.cuda.launch cimport MOST_ARGUMENTS, Call, point_at_arguments, values_of
from cudaep.device.cuda.stream cimport Stream

from cudaep.errors import DeviceError

cdef extern from *:
    """
    // CUDA 13 gave cuStreamGetCaptureInfo one more parameter, and Cython has no conditional compilation.
    template <class GetCaptureInfo>
    static CUresult latest_nodes(GetCaptureInfo get, CUstream stream, const CUgraphNode** nodes, size_t* count) {
        CUstreamCaptureStatus status;
    #if CUDA_VERSION >= 13000
        const CUgraphEdgeData* edges;
        return get(stream, &status, nullptr, nullptr, nodes, &edges, count);
    #else
        return get(stream, &status, nullptr, nullptr, nodes, count);
    #endif
    }
    """
    cydriver.CUresult latest_nodes(...) nogil


cdef cydriver.CUresult patch(cydriver.CUgraphExec graph, MovableNode* movable, const int64_t* registers) noexcept nogil:
    cdef void* parameters[MOST_ARGUMENTS]
    cdef cydriver.CUDA_KERNEL_NODE_PARAMS node
    cdef size_t index
    for index in range(movable.values.size()):
        if movable.values[index] != registers[movable.call.arguments[index]]:
            break
    else:
        if movable.blocks == registers[movable.call.blocks]:
            return cydriver.CUDA_SUCCESS
    if not 0 < registers[movable.call.blocks] <= INT32_MAX:
        return cydriver.CUDA_ERROR_INVALID_VALUE
    point_at_arguments(parameters, &movable.call, registers)
    memset(&node, 0, sizeof(node))
    node.func = movable.call.function
    node.gridDimX = registers[movable.call.blocks]
    node.blockDimX = movable.call.threads
    node.gridDimY = node.gridDimZ = node.blockDimY = node.blockDimZ = 1
    node.sharedMemBytes = movable.call.shared_bytes
    node.kernelParams = parameters
    status = cydriver.cuGraphExecKernelNodeSetParams(graph, movable.node, &node)
    if status == cydriver.CUDA_SUCCESS:
        remember(movable, registers)
    return status


cdef void remember(MovableNode* movable, const int64_t* registers) noexcept nogil:
    cdef size_t index
    movable.blocks = registers[movable.call.blocks]
    for index in range(movable.values.size()):
        movable.values[index] = registers[movable.call.arguments[index]]


@cython.final
@cython.no_gc
cdef class Graph:
    """`kept` is whatever owns the kernels that it launches. The C methods expect the context to be current.

    `lock` is never waited for with the GIL held.
    """

    def __init__(self, Context context not None, Py_ssize_t register_count, kept):
        self.context = context
        self.register_count = register_count
        self.kept = kept

    def __dealloc__(self):
        self.destroy()

    def launch(self, Stream stream not None, registers):
        if self.closed:
            raise DeviceError("The graph is closed.")
        queue = stream.opened()
        cdef const int64_t* values = values_of(registers, self.register_count)
        with nogil:
            previous = self.context.enter()
            self.lock.lock()
            status = self.replay(queue, values)
            self.lock.unlock()
            self.context.finish(previous, status, "launch a graph")

    def close(self):
        self.destroy()
        self.kept = None

    cdef int begin(self, cydriver.CUstream stream) except -1 nogil:
        # The stricter modes fail calls that are none of the capture's business, such as a finalizer's cuMemFree.
        return check(cydriver.cuStreamBeginCapture(stream, cydriver.CU_STREAM_CAPTURE_MODE_RELAXED), "begin a capture")

    cdef int note_movable(self, cydriver.CUstream stream, Call* call, const int64_t* registers) except -1 nogil:
        """`call` has just been recorded, so its node is the only one that the next would depend on."""
        cdef const cydriver.CUgraphNode* nodes = NULL
        cdef size_t count = 0
        cdef MovableNode movable
        status = latest_nodes(cydriver.cuStreamGetCaptureInfo, stream, &nodes, &count)
        if status == cydriver.CUDA_SUCCESS and count != 1:
            status = cydriver.CUDA_ERROR_STREAM_CAPTURE_INVALIDATED
        check(status, "find a kernel's node")
        movable.node = nodes[0]
        movable.call = call[0]
        movable.values.resize(call.arguments.size())
        remember(&movable, registers)
        self.movable.push_back(movable)
        return 0

    cdef cydriver.CUresult end(self, cydriver.CUstream stream) noexcept nogil:
        cdef cydriver.CUgraph graph = NULL
        status = cydriver.cuStreamEndCapture(stream, &graph)
        if status == cydriver.CUDA_SUCCESS:
            self.graph = graph
        return status

    cdef int instantiate(self) except -1 nogil:
        cdef size_t count = 0
        cdef cydriver.CUgraphExec executable = NULL
        check(cydriver.cuGraphGetNodes(self.graph, NULL, &count), "count a graph's nodes")
        if count:
            check(cydriver.cuGraphInstantiate(&executable, self.graph, 0), "instantiate a graph")
            self.executable = executable
        if self.movable.empty():  # only patching needs the recording, whose nodes name the executable's
            cydriver.cuGraphDestroy(self.graph)
            self.graph = NULL
        return 0

    cdef cydriver.CUresult replay(self, cydriver.CUstream stream, const int64_t* registers) noexcept nogil:
        cdef size_t index
        if self.executable == NULL:
            return cydriver.CUDA_SUCCESS
        for index in range(self.movable.size()):
            status = patch(self.executable, &self.movable[index], registers)
            if status != cydriver.CUDA_SUCCESS:
                return status
        return cydriver.cuGraphLaunch(self.executable, stream)

    cdef void destroy(self) noexcept:
        closed, self.closed = self.closed, True
        if closed or self.context is None or not self.context.alive():
            return
        with nogil:
            previous = self.context.enter()
            self.lock.lock()
            if self.executable != NULL:
                cydriver.cuGraphExecDestroy(self.executable)  # the driver defers this past queued launches
            if self.graph != NULL:
                cydriver.cuGraphDestroy(self.graph)
            self.executable = NULL
            self.graph = NULL
            self.lock.unlock()
            self.context.leave(previous)
