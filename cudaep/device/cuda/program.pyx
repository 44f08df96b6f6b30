"""The launch loop: steps as a C array, walked without the GIL."""

cimport cython
from cuda.bindings cimport cydriver
from libc.stdint cimport INT32_MAX, int64_t, uintptr_t
from libc.string cimport memset
from libcpp.vector cimport vector

from cudaep.device.cuda.context cimport Context, check
from cudaep.device.cuda.function cimport Function
from cudaep.device.cuda.gemm cimport Multiplier, Product, describe
from cudaep.device.cuda.graph cimport Graph
from cudaep.device.cuda.launch cimport MAP_OPERANDS, MOST_ARGUMENTS, MOST_MAPS, Call, point_at_arguments, values_of
from cudaep.device.cuda.stream cimport Event, Stream

import gc

from cudaep.errors import CaptureError, DeviceError
from cudaep.plan.steps import Convolution, Gemm, Track, Launch, Record, Upload

cdef enum Kind:
    KERNEL
    COPY_TRACK_KERNEL
    PRODUCT
    CONVOLUTION
    UPLOAD
    RECORD
    WAIT


cdef struct Instruction:
    Kind kind
    size_t index  # among the steps of its kind


cdef struct Copy:
    cydriver.CUdeviceptr target
    uintptr_t source
    size_t nbytes


cdef struct Fence:
    cydriver.CUevent event
    bint on_copy_track


cdef int upload(const Copy* copy, cydriver.CUstream stream) except -1 nogil:
    return check(cydriver.cuMemcpyHtoDAsync(copy.target, <void*>copy.source, copy.nbytes, stream), "copy to the GPU")


cdef int order(Kind kind, const Fence* fence, cydriver.CUstream stream) except -1 nogil:
    if kind == RECORD:
        return check(cydriver.cuEventRecord(fence.event, stream), "record an event")
    return check(cydriver.cuStreamWaitEvent(stream, fence.event, 0), "order two streams")


cdef int refuse_grid(int64_t blocks) except -1 with gil:
    raise DeviceError(f"A grid has 0 to {INT32_MAX} blocks, and this one needs {blocks}. Use smaller inputs.")


cdef int encode_map(void* target, const int* operands, const int64_t* registers) except -1 nogil:
    cdef cydriver.cuuint64_t shape[5]
    cdef cydriver.cuuint64_t strides[4]
    cdef cydriver.cuuint32_t box[5]
    cdef cydriver.cuuint32_t steps[5]
    cdef int axis, itemsize = registers[operands[1]]
    for axis in range(5):
        shape[axis], box[axis], steps[axis] = registers[operands[4 + axis]], registers[operands[9 + axis]], 1
    for axis in range(4):
        strides[axis] = registers[operands[14 + axis]]
    # Types and swizzles count up by powers of two: from 1 byte an element, and from 16 bytes a row.
    cdef int kind = cydriver.CU_TENSOR_MAP_DATA_TYPE_TFLOAT32 if registers[operands[2]] else itemsize >> 1
    return check(cydriver.cuTensorMapEncodeTiled(
        <cydriver.CUtensorMap*>target, <cydriver.CUtensorMapDataType>kind, registers[operands[3]],
        <void*>registers[operands[0]], shape, strides, box, steps, cydriver.CU_TENSOR_MAP_INTERLEAVE_NONE,
        <cydriver.CUtensorMapSwizzle>min(box[0] * itemsize >> 5, 3), cydriver.CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
        cydriver.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
    ), "describe a tensor to the copy engine")


cdef int launch_kernel(Call* call, const int64_t* registers, cydriver.CUstream stream) except -1 nogil:
    cdef void* parameters[MOST_MAPS + MOST_ARGUMENTS]
    cdef char room[128 * (MOST_MAPS + 1)]  # a map has 128 bytes, and is aligned to them
    cdef size_t index, maps = call.maps.size() // MAP_OPERANDS
    cdef cydriver.CUlaunchConfig config
    cdef cydriver.CUlaunchAttribute attributes[3]
    cdef cydriver.CUlaunchAttribute* attribute = attributes
    cdef int64_t blocks = registers[call.blocks]
    if not 0 < blocks <= INT32_MAX:
        refuse_grid(blocks)
    memset(&config, 0, sizeof(config))
    config.gridDimX = blocks
    config.blockDimX = call.threads
    config.gridDimY = config.gridDimZ = config.blockDimY = config.blockDimZ = 1
    config.sharedMemBytes = call.shared_bytes
    config.hStream = stream
    memset(attributes, 0, sizeof(attributes))
    if call.overlaps:
        attribute.id = cydriver.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        attribute.value.programmaticStreamSerializationAllowed = 1
        attribute += 1
    if call.cooperative:
        attribute.id = cydriver.CU_LAUNCH_ATTRIBUTE_COOPERATIVE
        attribute.value.cooperative = 1
        attribute += 1
    if call.cluster >= 0 and registers[call.cluster] > 1:
        attribute.id = cydriver.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
        attribute.value.clusterDim.x = registers[call.cluster]
        attribute.value.clusterDim.y = attribute.value.clusterDim.z = 1
        attribute += 1
    config.attrs = attributes
    config.numAttrs = attribute - attributes
    for index in range(maps):
        parameters[index] = <void*>((<uintptr_t>&room[0] // 128 + 1 + index) * 128)
        encode_map(parameters[index], &call.maps[index * MAP_OPERANDS], registers)
    point_at_arguments(parameters + maps, call, registers)
    return check(cydriver.cuLaunchKernelEx(&config, call.function, parameters, NULL), "launch a kernel")


cdef int launch_convolution(list prepared, size_t index, registers, cydriver.CUstream stream) except -1 with gil:
    prepared[index].launch(<uintptr_t>stream, registers)
    return 0


@cython.final
cdef class Program:
    """The arrays never change once built, so any number of threads may launch it.

    `multipliers` holds the device's idle ones. A launch takes one for itself, and so needs no lock.
    """

    cdef Context context
    cdef object recorder
    cdef list multipliers
    cdef vector[Instruction] instructions
    cdef vector[Call] calls
    cdef vector[Product] products
    cdef vector[Copy] copies
    cdef vector[Fence] fences
    cdef Stream copy_stream  # None until a step needs it
    cdef dict events
    cdef list convolutions
    cdef list labels
    cdef Py_ssize_t register_count
    cdef object functions  # None once closed

    def __init__(
        self,
        Context context not None,
        steps,
        register,
        dict functions not None,
        list multipliers not None,
        prepare_convolution,
        recorder not None,
    ):
        self.context = context
        self.recorder = recorder
        self.multipliers = multipliers
        self.functions = functions
        self.events = {}
        self.convolutions = []
        self.labels = []

        def counted(operand):
            index = register(operand)
            self.register_count = max(self.register_count, index + 1)
            return index

        for step in steps:
            if isinstance(step, Launch):
                self.instructions.push_back(Instruction(self.kind_of(step), self.calls.size()))
                self.add_call(step, functions[step.kernel], counted)
                self.labels.append(step.label or step.kernel.name)
            elif isinstance(step, Gemm):
                self.instructions.push_back(Instruction(PRODUCT, self.products.size()))
                self.products.push_back(describe(step, counted))
                self.labels.append(step.label or "a matrix product")
            elif isinstance(step, Convolution):
                self.instructions.push_back(Instruction(CONVOLUTION, len(self.convolutions)))
                self.convolutions.append(prepare_convolution(step, counted))
                self.labels.append(step.label or "a convolution")
            else:
                self.add_paging(step)
                self.labels.append("streaming weights")
        self.put_back(self.take_multiplier())  # a missing cuBLASLt shows now, and not in the middle of a run

    def launch(self, Stream stream not None, registers):
        functions = self.opened()
        multiplier = self.take_multiplier()
        try:
            self.walk(stream, self.copy_stream, registers, multiplier, None)
        except BaseException:
            if self.copy_stream is not None:
                self.copy_stream.wait()  # the caller's stream may not have been told to wait for it
            raise
        finally:
            self.put_back(multiplier)
        del functions  # held until here, in case another thread closed the program

    def capture(self, registers):
        kept = [self.opened()]
        values_of(registers, self.register_count)
        multiplier = self.take_multiplier()
        with nogil:
            previous = self.context.enter()
        try:
            for convolution in self.convolutions:
                kept.append(convolution.build(registers))
            return self.recorder.graph(lambda streams: self.recorded(streams, registers, multiplier, kept))
        finally:
            with nogil:
                self.context.leave(previous)
            self.put_back(multiplier)

    def recorded(self, tuple streams, registers, Multiplier multiplier, list kept):
        cdef Graph graph = Graph(self.context, self.register_count, kept)
        try:
            self.record(graph, streams[0], streams[1], registers, multiplier)
            self.recorder.bring_home(<uintptr_t>graph.graph)
            with nogil:
                graph.instantiate()
        except Exception as error:
            graph.close()
            raise CaptureError(f"The steps could not be captured: {error}") from error
        return graph

    def close(self):
        self.functions = None

    cdef opened(self):
        if self.functions is None:
            raise DeviceError("The program is closed.")
        return self.functions

    cdef Kind kind_of(self, step) except *:
        if step.track is Track.COMPUTE:
            return KERNEL
        self.open_copy_track()
        return COPY_TRACK_KERNEL

    cdef int open_copy_track(self) except -1:
        if self.copy_stream is None:
            self.copy_stream = Stream(self.context)
        return 0

    cdef int add_call(self, step, Function function, register) except -1:
        cdef Call call
        if len(step.arguments) > MOST_ARGUMENTS:
            raise DeviceError(f"{step.kernel.name} has {len(step.arguments)} arguments, of {MOST_ARGUMENTS} at most.")
        function.allow_shared(step.shared_bytes)
        call.function = function.handle
        call.blocks = register(step.blocks)
        call.cluster = -1 if type(step.cluster) is int and step.cluster == 1 else register(step.cluster)
        call.threads = step.threads
        call.shared_bytes = step.shared_bytes
        call.overlaps = step.overlaps and self.context.traits.arch >= 90
        call.cooperative = step.cooperative
        call.movable = step.movable
        for argument in step.arguments:
            call.arguments.push_back(register(argument))
        assert len(step.maps) <= MOST_MAPS
        for each in step.maps:
            for operand in each.operands:
                call.maps.push_back(register(operand))
        self.calls.push_back(call)
        return 0

    cdef int add_paging(self, step) except -1:
        cdef Fence fence
        self.open_copy_track()
        if isinstance(step, Upload):
            self.instructions.push_back(Instruction(UPLOAD, self.copies.size()))
            self.copies.push_back(Copy(step.target, step.source, step.nbytes))
            return 0
        if step.fence not in self.events:
            self.events[step.fence] = Event(self.context)
        fence.event = (<Event>self.events[step.fence]).opened()
        fence.on_copy_track = step.track is Track.COPY
        self.instructions.push_back(Instruction(RECORD if isinstance(step, Record) else WAIT, self.fences.size()))
        self.fences.push_back(fence)
        return 0

    cdef Multiplier take_multiplier(self):
        if self.products.empty():
            return None
        return self.multipliers.pop() if self.multipliers else Multiplier(self.context)

    cdef int put_back(self, Multiplier multiplier) except -1:
        if multiplier is not None:
            self.multipliers.append(multiplier)
        return 0

    cdef int record(self, Graph graph, Stream compute, Stream copies, registers, Multiplier multiplier) except -1:
        cdef cydriver.CUresult status = cydriver.CUDA_SUCCESS
        with self.context.capture_lock:
            stream = compute.opened()
            # A finalizer that waited for the device from this thread would ruin the capture.
            collecting = gc.isenabled()
            gc.disable()
            try:
                with nogil:
                    graph.begin(stream)
                try:
                    self.walk(compute, copies, registers, multiplier, graph)
                finally:
                    with nogil:
                        status = graph.end(stream)
            finally:
                if collecting:
                    gc.enable()
        return check(status, "end a capture")

    cdef int walk(self, Stream compute, Stream copies, registers, Multiplier multiplier, Graph graph) except -1:
        """Queue every step. `graph` is the one being recorded, or None."""
        cdef const int64_t* values = values_of(registers, self.register_count)
        cdef cydriver.CUstream stream = compute.opened(), copy_stream = NULL
        if copies is not None:
            copy_stream = copies.opened()
        cdef const Fence* fence
        cdef Py_ssize_t position = -1
        cdef Instruction instruction
        cdef Call* call
        try:
            with nogil:
                previous = self.context.enter()
                try:
                    for position in range(<Py_ssize_t>self.instructions.size()):
                        instruction = self.instructions[position]
                        if instruction.kind == PRODUCT:
                            multiplier.launch(&self.products[instruction.index], values, stream)
                        elif instruction.kind == CONVOLUTION:
                            launch_convolution(self.convolutions, instruction.index, registers, stream)
                        elif instruction.kind == UPLOAD:
                            upload(&self.copies[instruction.index], copy_stream)
                        elif instruction.kind == COPY_TRACK_KERNEL:
                            launch_kernel(&self.calls[instruction.index], values, copy_stream)
                        elif instruction.kind != KERNEL:
                            fence = &self.fences[instruction.index]
                            order(instruction.kind, fence, copy_stream if fence.on_copy_track else stream)
                        elif values[self.calls[instruction.index].blocks] != 0:
                            call = &self.calls[instruction.index]
                            launch_kernel(call, values, stream)
                            if call.movable and graph is not None:
                                graph.note_movable(stream, call, values)
                finally:
                    self.context.leave(previous)
        except DeviceError as error:
            if position < 0:
                raise
            raise DeviceError(f"{self.labels[position]}: {error}") from error
        return 0
