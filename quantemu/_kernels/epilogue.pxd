# A job's steps and store as the drivers see them.
from libc.stdint cimport int64_t

from quantemu._kernels.micro cimport Array, Encoding, Kernels, MxRule, Op, Step, Store

cdef enum:
    MAX_STEPS = 16  # with those of the gates
    FINISH_ROWS = 16  # the most rows of a Tile

# A GATE's own steps follow it.
cdef struct Program:
    int count
    Step steps[MAX_STEPS]
    int gate_lengths[MAX_STEPS]
    Encoding gate_encodings[MAX_STEPS]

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
cdef void load_tile(const Kernels *kernels, const Array *x, Encoding encoding, const Tile *tile) noexcept nogil
cdef void combine(const Kernels *kernels, Op op, const float *operands, int row_stride, int column_stride,
                  const Tile *tile) noexcept nogil
cdef void apply_program(const Kernels *kernels, const Program *program, const Tile *tile) noexcept nogil
cdef void finish_tile(const Kernels *kernels, const Epilogue *epilogue, const Tile *tile) noexcept nogil
