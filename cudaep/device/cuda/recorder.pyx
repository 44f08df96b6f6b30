"""The streams on which graphs are recorded.

While a stream is being captured, waiting for its context fails, ruins the capture, and can crash the driver. Any
thread may do that at any time, as by `torch.cuda.synchronize()`. So these streams belong to a green context, which
shares the primary one's memory and kernels but not its waits. Nothing ever runs there.
"""

from cuda.bindings cimport cydriver
from libc.stdint cimport uintptr_t
from libcpp.vector cimport vector

from cudaep.device.cuda.context cimport Context, check
from cudaep.device.cuda.stream cimport Stream

from cudaep import watch
from cudaep.errors import Error


cdef int move_node(cydriver.CUgraphNode node, cydriver.CUcontext context) except -1 nogil:
    """A node belongs to the context that was current when its parameters were last set."""
    cdef cydriver.CUgraphNodeType kind
    cdef cydriver.CUDA_KERNEL_NODE_PARAMS kernel
    cdef cydriver.CUDA_MEMCPY3D copy
    cdef cydriver.CUDA_MEMSET_NODE_PARAMS fill
    check(cydriver.cuGraphNodeGetType(node, &kind), "tell a node's type")
    if kind == cydriver.CU_GRAPH_NODE_TYPE_KERNEL:
        check(cydriver.cuGraphKernelNodeGetParams(node, &kernel), "describe a kernel's node")
        kernel.ctx = context
        if kernel.kern != NULL:
            kernel.func = NULL
        check(cydriver.cuGraphKernelNodeSetParams(node, &kernel), "move a kernel's node")
    elif kind == cydriver.CU_GRAPH_NODE_TYPE_MEMCPY:
        check(cydriver.cuGraphMemcpyNodeGetParams(node, &copy), "describe a copy's node")
        check(cydriver.cuGraphMemcpyNodeSetParams(node, &copy), "move a copy's node")
    elif kind == cydriver.CU_GRAPH_NODE_TYPE_MEMSET:
        check(cydriver.cuGraphMemsetNodeGetParams(node, &fill), "describe a fill's node")
        check(cydriver.cuGraphMemsetNodeSetParams(node, &fill), "move a fill's node")
    return 0


cdef class Recorder:
    """Its callers make the primary context current."""

    cdef Context context
    cdef tuple apart, plain
    cdef bint warned

    def __init__(self, Context context not None):
        self.context = context

    def graph(self, record):
        """`record` gets streams for the compute track and the copy track, which the context's capture lock guards.

        Not every driver has green contexts, and no library promises to work in one, so plain streams come second.
        """
        try:
            with self.context.capture_lock:
                self.apart = self.apart or self.open_apart()
            return record(self.apart)
        except (Error, RuntimeError) as error:  # the bindings raise the latter where a driver lacks a function
            reason = str(error)
        with self.context.capture_lock:
            self.plain = self.plain or (Stream(self.context), Stream(self.context))
        graph = record(self.plain)
        if not self.warned:
            self.warned = True
            watch.log.warning("other threads must not wait for the whole GPU during a capture: %s", reason)
        return graph

    def open_apart(self):
        cdef cydriver.CUdevResource all_of_it
        cdef cydriver.CUdevResourceDesc description
        cdef cydriver.CUgreenCtx green
        cdef cydriver.CUcontext as_context
        cdef cydriver.CUstream made[2]
        cdef cydriver.CUdevice device = self.context.device
        cdef const char* action = "create a green context"
        cdef int track
        with nogil:
            check(cydriver.cuDeviceGetDevResource(device, &all_of_it, cydriver.CU_DEV_RESOURCE_TYPE_SM), action)
            check(cydriver.cuDevResourceGenerateDesc(&description, &all_of_it, 1), action)
            check(cydriver.cuGreenCtxCreate(&green, description, device, cydriver.CU_GREEN_CTX_DEFAULT_STREAM), action)
            # Only after this can a library make a stream's context current, as cuDNN does.
            check(cydriver.cuCtxFromGreenCtx(&as_context, green), action)
            for track in range(2):
                check(cydriver.cuGreenCtxStreamCreate(&made[track], green, cydriver.CU_STREAM_NON_BLOCKING, 0), action)
        return Stream(self.context, <uintptr_t>made[0]), Stream(self.context, <uintptr_t>made[1])

    def bring_home(self, uintptr_t recorded):
        """Gives a graph's nodes to the primary context, as if they had been recorded there."""
        cdef vector[cydriver.CUgraphNode] nodes
        cdef cydriver.CUgraph graph = <cydriver.CUgraph>recorded
        cdef size_t count = 0
        with nogil:
            check(cydriver.cuGraphGetNodes(graph, NULL, &count), "count a graph's nodes")
            if count:
                nodes.resize(count)
                check(cydriver.cuGraphGetNodes(graph, nodes.data(), &count), "list a graph's nodes")
            for node in nodes:
                move_node(node, self.context.handle)
