# A job's steps and store as the drivers see them.
from libc.stdint cimport int64_t

from quantemu._kernels.micro cimport PANEL, Array, Kernels, MxRule, Op, Step, Store
from quantemu._kernels.records cimport Input

cdef enum:
    MAX_STEPS = 16  # with those of the gates
    FINISH_ROWS = 16  # the most rows of a Tile
    TILE_VALUES = FINISH_ROWS * PANEL  # and the most values, with the padding

# A GATE's own steps follow it.
cdef struct Program:
    int count
    Step steps[MAX_STEPS]
    int gate_lengths[MAX_STEPS]
    Input gates[MAX_STEPS]

cdef struct Epilogue:
    Program program
    Store store
    Array out
    Array offsets, is_signed  # Requantize
    # MxQuantize
    int mx_group
    MxRule rule
    Array scales

# Some rows and columns of a problem. `column` is a multiple of PANEL, and the rows of `values` are padded to one.
cdef struct Tile:
    int64_t problem, row, column
    int rows, columns
    float *values

cdef int read_steps(object steps, int64_t problems, int64_t m, int64_t n, Program *program, list keep) except -1
cdef int read_epilogue(object job, int64_t problems, int64_t matrices, int64_t m, int64_t n, Epilogue *epilogue,
                       list keep) except -1
cdef void combine(const Kernels *kernels, Op op, const float *operands, int row_stride, int column_stride,
                  const Tile *tile) noexcept nogil
cdef void apply_program(const Kernels *kernels, const Program *program, const Tile *tile) noexcept nogil
cdef void finish_tile(const Kernels *kernels, const Epilogue *epilogue, const Tile *tile) noexcept nogil
