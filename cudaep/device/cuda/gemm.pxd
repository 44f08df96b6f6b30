cimport cython
from cuda.bindings cimport cydriver
from libc.stdint cimport int64_t
from libcpp.string cimport string
from libcpp.unordered_map cimport unordered_map
from nvmath.bindings cimport cycublasLt as lt

from cudaep.device.cuda.context cimport Context


cdef struct MatrixRegisters:
    int address
    int leading
    int batch_stride
    bint transposed


# A Gemm step, with the index of a register in place of each operand.
cdef struct Product:
    int element_type
    int itemsize
    int compute_type
    double alpha
    int batch
    int m
    int n
    int k
    int workspace
    int workspace_bytes
    int bias  # -1 for none
    bint has_residual
    MatrixRegisters matrices[4]  # cuBLASLt's A, B, C and D


cdef struct Choice:
    lt.cublasLtMatmulDesc_t operation
    lt.cublasLtMatrixLayout_t layouts[4]
    lt.cublasLtMatmulAlgo_t algorithm


cdef Product describe(step, register) except *


@cython.final
@cython.no_gc
cdef class Multiplier:
    cdef Context context
    cdef lt.cublasLtHandle_t handle
    cdef lt.cublasLtMatmulPreference_t preference
    cdef unordered_map[string, Choice] choices
    cdef string key

    cdef int launch(self, const Product* product, const int64_t* registers, cydriver.CUstream stream) except -1 nogil
    cdef void forget(self) noexcept nogil
