"""Matrix products by cuBLASLt.

cuBLASLt is column-major, and a row-major matrix read that way is its transpose. So it is asked for
out' = b' a': its A is the step's b, its B is the step's a, and its bias runs along n.
"""

cimport cython
from cuda.bindings cimport cydriver
from libc.stdint cimport int32_t, int64_t, uint32_t
from libc.string cimport memcpy, memset
from nvmath.bindings cimport cycublas as blas, cycublasLt as lt

from cudaep.device.cuda.context cimport Context

from cudaep.dtypes import BFLOAT16, FLOAT16, FLOAT32, FLOAT64
from cudaep.errors import DeviceError, Error, OutOfMemoryError

cdef extern from "library_types.h":
    enum:
        CUDA_R_16F
        CUDA_R_16BF
        CUDA_R_32F
        CUDA_R_64F

cdef enum:
    A = 0
    B = 1
    C = 2
    D = 3

cdef enum:
    MOST_CHOICES = 8192
    LARGEST_BATCH = 65535  # the batch is a grid's third axis
    # No kernel gains from more, and beyond it the choice would depend on where buffers were placed.
    WIDEST_ALIGNMENT = 16

ELEMENT_TYPES = {FLOAT16: CUDA_R_16F, BFLOAT16: CUDA_R_16BF, FLOAT32: CUDA_R_32F, FLOAT64: CUDA_R_64F}


cdef struct Layout:
    int64_t rows
    int64_t columns
    int64_t leading
    int64_t batch_stride
    int64_t transposed
    int64_t alignment


# All that the choice of an algorithm depends on. It has no padding, so its bytes serve as a key.
cdef struct Problem:
    int64_t element_type
    int64_t compute_type
    int64_t batch
    int64_t workspace_bytes
    int64_t has_bias
    Layout layouts[4]


cdef MatrixRegisters matrix_registers(matrix, register) except *:
    return MatrixRegisters(
        register(matrix.address), register(matrix.leading), register(matrix.batch_stride), matrix.transposed
    )


cdef Product describe(step, register) except *:
    cdef Product product
    if step.dtype not in ELEMENT_TYPES:
        raise DeviceError(f"cuBLASLt multiplies float16, bfloat16, float32 and float64, but not {step.dtype}.")
    product.element_type = ELEMENT_TYPES[step.dtype]
    product.itemsize = step.dtype.itemsize
    if product.element_type == CUDA_R_64F:
        product.compute_type = blas.CUBLAS_COMPUTE_64F
    elif product.element_type == CUDA_R_32F and step.tf32:
        product.compute_type = blas.CUBLAS_COMPUTE_32F_FAST_TF32
    else:
        product.compute_type = blas.CUBLAS_COMPUTE_32F
    product.alpha = step.alpha
    product.batch = register(step.batch)
    product.m = register(step.m)
    product.n = register(step.n)
    product.k = register(step.k)
    product.workspace = register(step.workspace)
    product.workspace_bytes = register(step.workspace_bytes)
    product.bias = -1 if step.bias is None else register(step.bias)
    product.has_residual = step.residual is not None
    product.matrices[A] = matrix_registers(step.b, register)
    product.matrices[B] = matrix_registers(step.a, register)
    product.matrices[D] = matrix_registers(step.out, register)
    product.matrices[C] = matrix_registers(step.residual, register) if product.has_residual else product.matrices[D]
    return product


cdef int fail(blas.cublasStatus_t status, const char* action) except -1 with gil:
    kind = OutOfMemoryError if status == blas.CUBLAS_STATUS_ALLOC_FAILED else DeviceError
    raise kind(f"cuBLASLt could not {action.decode()}: {lt.cublasLtGetStatusName(status).decode()}.")


cdef inline int check(blas.cublasStatus_t status, const char* action) except -1 nogil:
    return 0 if status == blas.CUBLAS_STATUS_SUCCESS else fail(status, action)


cdef int refuse(Problem problem, blas.cublasStatus_t status) except -1 with gil:
    raise DeviceError(f"cuBLASLt has no algorithm ({lt.cublasLtGetStatusName(status).decode()}) for {problem}.")


cdef inline int64_t alignment_of(int64_t bits) noexcept nogil:
    bits |= WIDEST_ALIGNMENT
    return bits & -bits


cdef void pose(Problem* problem, const Product* product, const int64_t* registers, int64_t batch) noexcept nogil:
    cdef int64_t m = registers[product.m], n = registers[product.n], k = registers[product.k]
    cdef int64_t rows, columns, stride
    cdef const MatrixRegisters* matrix
    cdef Layout* layout
    cdef int which
    problem.element_type = product.element_type
    problem.compute_type = product.compute_type
    problem.batch = batch
    problem.workspace_bytes = registers[product.workspace_bytes]
    problem.has_bias = product.bias >= 0
    for which in range(4):
        matrix = &product.matrices[which]
        layout = &problem.layouts[which]
        rows = k if which == B else n
        columns = k if which == A else m
        if matrix.transposed:
            rows, columns = columns, rows
        stride = registers[matrix.batch_stride] if registers[product.batch] > 1 else 0
        layout.rows = rows
        layout.columns = columns
        # A lone column has no meaningful distance to the next, but cuBLASLt checks it all the same.
        layout.leading = rows if columns == 1 else registers[matrix.leading]
        layout.batch_stride = stride
        layout.transposed = matrix.transposed
        layout.alignment = alignment_of(registers[matrix.address] | stride * product.itemsize)
    if problem.has_bias:  # it is read in vectors as wide as the output's
        for which in range(C, D + 1):
            layout = &problem.layouts[which]
            layout.alignment = alignment_of(layout.alignment | registers[product.bias])


cdef int set_operation(Choice* choice, lt.cublasLtMatmulDescAttributes_t name, int32_t value) except -1 nogil:
    return check(lt.cublasLtMatmulDescSetAttribute(choice.operation, name, &value, sizeof(value)), "take an option")


cdef int set_bias(Choice* choice, int64_t address) except -1 nogil:
    status = lt.cublasLtMatmulDescSetAttribute(
        choice.operation, lt.CUBLASLT_MATMUL_DESC_BIAS_POINTER, &address, sizeof(address)
    )
    return check(status, "take a bias")


cdef int prefer(lt.cublasLtMatmulPreference_t preference, int name, const void* value, size_t size) except -1 nogil:
    status = lt.cublasLtMatmulPreferenceSetAttribute(
        preference, <lt.cublasLtMatmulPreferenceAttributes_t>name, value, size
    )
    return check(status, "take a preference")


cdef int create_layout(lt.cublasLtMatrixLayout_t* made, const Problem* problem, int which) except -1 nogil:
    cdef const Layout* layout = &problem.layouts[which]
    cdef int32_t batch = problem.batch
    status = lt.cublasLtMatrixLayoutCreate(
        made, <lt.cudaDataType>problem.element_type, layout.rows, layout.columns, layout.leading
    )
    check(status, "describe a matrix")
    if batch > 1:
        status = lt.cublasLtMatrixLayoutSetAttribute(
            made[0], lt.CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT, &batch, sizeof(batch)
        )
        check(status, "describe a batch")
        status = lt.cublasLtMatrixLayoutSetAttribute(
            made[0], lt.CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET, &layout.batch_stride, sizeof(int64_t)
        )
        check(status, "describe a batch")
    return 0


cdef bint round_rows(Problem* problem) noexcept nogil:
    """The heuristic takes as long as a small model, so products of nearly equal height share one answer."""
    cdef int64_t m = problem.layouts[D].columns, unit = 64 if m <= 2048 else 128
    cdef int which
    if m <= 256 or m % unit == 0 or problem.batch > 1 or problem.layouts[B].transposed:
        return False
    for which in range(B, D + 1):
        problem.layouts[which].columns = m + unit - m % unit
    return True


cdef int choose(Multiplier multiplier, Choice* choice, const Problem* problem) except -1 nogil:
    """Fill in a zeroed choice with the heuristic's first answer. Timing would make results vary between runs."""
    cdef Problem rounded
    memcpy(&rounded, problem, sizeof(Problem))
    cdef bint shares = round_rows(&rounded)
    if shares:
        choice.algorithm = choice_for(multiplier, &rounded).algorithm
    cdef lt.cublasLtMatmulHeuristicResult_t result
    cdef int which, found = 0
    cdef uint32_t alignment
    cdef int scale_type = CUDA_R_64F if problem.element_type == CUDA_R_64F else CUDA_R_32F
    status = lt.cublasLtMatmulDescCreate(
        &choice.operation, <blas.cublasComputeType_t>problem.compute_type, <lt.cudaDataType_t>scale_type
    )
    check(status, "describe a product")
    if problem.layouts[A].transposed:
        set_operation(choice, lt.CUBLASLT_MATMUL_DESC_TRANSA, blas.CUBLAS_OP_T)
    if problem.layouts[B].transposed:
        set_operation(choice, lt.CUBLASLT_MATMUL_DESC_TRANSB, blas.CUBLAS_OP_T)
    if problem.has_bias:
        set_operation(choice, lt.CUBLASLT_MATMUL_DESC_EPILOGUE, lt.CUBLASLT_EPILOGUE_BIAS)
        set_bias(choice, 4096 + problem.layouts[D].alignment)  # the heuristic looks only at its alignment
    for which in range(4):
        create_layout(&choice.layouts[which], problem, which)
        alignment = problem.layouts[which].alignment
        prefer(multiplier.preference, <int>lt.CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES + which, &alignment, 4)
    prefer(multiplier.preference, lt.CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, &problem.workspace_bytes, 8)
    if shares:
        status = lt.cublasLtMatmulAlgoCheck(
            multiplier.handle,
            choice.operation,
            choice.layouts[A],
            choice.layouts[B],
            choice.layouts[C],
            choice.layouts[D],
            &choice.algorithm,
            &result,
        )
        if status == blas.CUBLAS_STATUS_SUCCESS and <int64_t>result.workspaceSize <= problem.workspace_bytes:
            return 0
    status = lt.cublasLtMatmulAlgoGetHeuristic(
        multiplier.handle,
        choice.operation,
        choice.layouts[A],
        choice.layouts[B],
        choice.layouts[C],
        choice.layouts[D],
        multiplier.preference,
        1,
        &result,
        &found,
    )
    if status != blas.CUBLAS_STATUS_SUCCESS or found == 0:
        refuse(problem[0], status)
    choice.algorithm = result.algo
    return 0


cdef void destroy(Choice* choice) noexcept nogil:
    cdef int which
    if choice.operation != NULL:
        lt.cublasLtMatmulDescDestroy(choice.operation)
    for which in range(4):
        if choice.layouts[which] != NULL:
            lt.cublasLtMatrixLayoutDestroy(choice.layouts[which])


cdef Choice* choice_for(Multiplier multiplier, const Problem* problem) except NULL nogil:
    cdef Choice choice
    cdef bint chosen = False
    multiplier.key.assign(<const char*>problem, sizeof(Problem))
    found = multiplier.choices.find(multiplier.key)
    if found != multiplier.choices.end():
        return &cython.operator.dereference(found).second
    if multiplier.choices.size() >= MOST_CHOICES:
        multiplier.forget()
    memset(&choice, 0, sizeof(choice))
    try:
        choose(multiplier, &choice, problem)
        chosen = True
    finally:
        if not chosen:
            destroy(&choice)
    multiplier.key.assign(<const char*>problem, sizeof(Problem))  # choosing may have looked up another
    multiplier.choices[multiplier.key] = choice
    return &multiplier.choices[multiplier.key]


@cython.final
@cython.no_gc
cdef class Multiplier:
    """A cuBLASLt handle and the algorithms chosen so far. Launching edits descriptors: one thread at a time."""

    def __init__(self, Context context not None):
        # Partial sums stay in the compute type, and are added in a fixed order.
        cdef uint32_t reductions = lt.CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE
        self.context = context
        try:
            with nogil:
                previous = context.enter()
                try:
                    check(lt.cublasLtCreate(&self.handle), "start")
                    check(lt.cublasLtMatmulPreferenceCreate(&self.preference), "start")
                    prefer(self.preference, lt.CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, &reductions, 4)
                finally:
                    context.leave(previous)
        except Error:
            raise
        except Exception as error:  # the first call has cuda-pathfinder load the library
            wheel = "nvidia-cublas" if cydriver.CUDA_VERSION >= 13000 else "nvidia-cublas-cu12"
            raise DeviceError(f"cuBLASLt could not be loaded (try `pip install {wheel}`): {error}") from error

    def __dealloc__(self):
        if self.handle != NULL and self.context.alive():
            with nogil:
                previous = self.context.enter()
                self.forget()
                if self.preference != NULL:
                    lt.cublasLtMatmulPreferenceDestroy(self.preference)
                lt.cublasLtDestroy(self.handle)
                self.context.leave(previous)

    cdef int launch(self, const Product* product, const int64_t* registers, cydriver.CUstream stream) except -1 nogil:
        """The context is current."""
        cdef Problem problem
        cdef int64_t addresses[4]
        cdef int64_t batch = registers[product.batch], done = 0
        cdef double wide_alpha = product.alpha, wide_beta = product.has_residual
        cdef float alpha = <float>wide_alpha, beta = <float>wide_beta
        cdef bint wide = product.element_type == CUDA_R_64F
        cdef int which
        while done < batch:
            pose(&problem, product, registers, min(batch - done, <int64_t>LARGEST_BATCH))
            choice = choice_for(self, &problem)
            if problem.has_bias:
                set_bias(choice, registers[product.bias])
            for which in range(4):
                addresses[which] = (
                    registers[product.matrices[which].address]
                    + done * problem.layouts[which].batch_stride * product.itemsize
                )
            status = lt.cublasLtMatmul(
                self.handle,
                choice.operation,
                <void*>&wide_alpha if wide else <void*>&alpha,
                <void*>addresses[A],
                choice.layouts[A],
                <void*>addresses[B],
                choice.layouts[B],
                <void*>&wide_beta if wide else <void*>&beta,
                <void*>addresses[C],
                choice.layouts[C],
                <void*>addresses[D],
                choice.layouts[D],
                &choice.algorithm,
                <void*>registers[product.workspace],
                problem.workspace_bytes,
                <lt.cudaStream_t>stream,
            )
            check(status, "multiply")
            done += problem.batch
        return 0

    cdef void forget(self) noexcept nogil:
        for entry in self.choices:
            destroy(&entry.second)
        self.choices.clear()
