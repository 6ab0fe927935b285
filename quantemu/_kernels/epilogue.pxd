# A job's steps and store as the drivers see them.
from libc.stdint cimport int64_t

from quantemu._kernels.micro cimport Array, Kernels, MxRule, Step, Store

cdef enum:
    MAX_STEPS = 8
    FINISH_ROWS = 16  # the most rows of a Tile

cdef struct Program:
    int count
    Step steps[MAX_STEPS]

cdef struct Epilogue:
    Program program
    Store store
    Array out
    Array offsets, is_signed  # Requantize
    # MxQuantize
    int mx_group
    MxRule rule
    Array scales

# Up to a panel of columns of a few rows, with its corner in a problem. The rows of `values` are PANEL apart.
cdef struct Tile:
    int64_t problem, row, column
    int rows, columns
    float *values

cdef int read_steps(object steps, int64_t problems, int64_t m, int64_t n, Program *program, list keep) except -1
cdef int read_epilogue(object job, int64_t problems, int64_t matrices, int64_t m, int64_t n, Epilogue *epilogue,
                       list keep) except -1
cdef void apply_program(const Kernels *kernels, const Program *program, const Tile *tile) noexcept nogil
cdef void finish_tile(const Kernels *kernels, const Epilogue *epilogue, const Tile *tile) noexcept nogil
