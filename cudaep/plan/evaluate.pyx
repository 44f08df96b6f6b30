# cython: boundscheck=False, wraparound=False, cdivision=True
"""Runs the code of a tape."""

from libc.stdint cimport INT64_MAX, INT64_MIN, int32_t, int64_t

cdef extern from *:
    bint __builtin_add_overflow(int64_t, int64_t, int64_t*) nogil
    bint __builtin_mul_overflow(int64_t, int64_t, int64_t*) nogil

OPERATIONS = ("add", "multiply", "div", "min", "max")


def evaluate(const int32_t[:, ::1] code, int64_t[::1] registers):
    """Sizes that fail a plan's guards are evaluated too, so nothing here may trap. Overflow saturates."""
    cdef Py_ssize_t i
    cdef int32_t operation
    cdef int64_t a, b, result
    for i in range(code.shape[0]):
        operation, a, b = code[i, 0], registers[code[i, 2]], registers[code[i, 3]]
        if operation == 0:
            if __builtin_add_overflow(a, b, &result):
                result = INT64_MIN if a < 0 else INT64_MAX
        elif operation == 1:
            if __builtin_mul_overflow(a, b, &result):
                result = INT64_MIN if (a < 0) != (b < 0) else INT64_MAX
        elif operation == 2:
            result = a / b - (a % b < 0) if b > 0 else 0
        elif operation == 3:
            result = min(a, b)
        else:
            result = max(a, b)
        registers[code[i, 1]] = result
