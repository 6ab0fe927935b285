# A MatmulJob as the drivers see it.
from libc.stdint cimport int64_t, uint8_t
from libc.string cimport memcpy, memset

from quantemu._kernels.micro cimport (
    PANEL, Array, CodeTable, Cube, Encoding, GemmKernel, Kernels, Matrix, Operands, element
)

cdef enum SumKind:
    WHOLE, BY_BLOCK, CHAINED, WITH_OFFSETS

cdef enum:
    SHORTEST_KC = 256  # of the integer kernels
    SHORTEST_GROUP = 64  # that may share a K block, since a row's own sums are taken over whole vectors

cdef struct Product:
    const Kernels *kernels
    Matrix a, b  # but for their data and start, which are in a Location
    int64_t m, n, k
    SumKind kind
    Operands operands
    bint floats
    # Integers
    bint keep_integers
    int group  # how much of a K block is summed before it joins the result; 0 for all of it
    int64_t segment  # k is packed and multiplied in pieces this long: all of it, or groups that don't divide a K block
    # Per column, indexed [problem, group, column].
    Array start, scales, offsets, shifts
    # Per block: as jobs.BlockSum or jobs.CubeSum has them.
    Array a_scales, b_scales
    # CHAINED
    bint split, corrected, by_segment, saturate, wide
    # Floats
    Cube cube
    const CodeTable *weight_table
    Encoding weight_scale_type

# Where one problem's matrix is.
cdef struct Location:
    const uint8_t *data
    int64_t start

# Consecutive rows of one problem. A task multiplies them by a span of panels, usually one.
cdef struct MBlock:
    int64_t problem, row
    Location a, b
    const GemmKernel *kernel
    int rows, span
    int64_t first_task
    char *packed


cdef inline Matrix located(Matrix matrix, Location location) noexcept nogil:
    matrix.data, matrix.start = location.data, location.start
    return matrix


cdef inline int64_t packed_rows(const Product *product, int64_t rows) noexcept nogil:
    """A row that is summed by halves packs as two. A last row of ones finds the sums of a correction."""
    return (2 * rows if product.split else rows) + product.corrected


cdef inline int64_t gemv_segment(const Product *product) noexcept nogil:
    """A GEMV kernel only sums, so each of a chain's groups is a segment to it. It takes no other groups."""
    if product.kind == WHOLE or product.kind == CHAINED:
        return product.group or product.segment
    return 0


cdef inline void gather_columns(const Array *array, int64_t problem, int64_t group, int64_t column, int columns,
                                void *to) noexcept nogil:
    """Copy 4-byte values for a panel, with zeros after the last column or for an absent array."""
    cdef int i
    memset(to, 0, 4 * PANEL)
    if array.data != NULL and array.stride[2] == 4:
        memcpy(to, element(array, problem, group, column), 4 * columns)
    elif array.data != NULL:
        for i in range(columns):
            memcpy(<char *>to + 4 * i, element(array, problem, group, column + i), 4)


cdef inline void repeat_first_row(float *state, int rows) noexcept nogil:
    cdef int row
    for row in range(1, rows):
        memcpy(state + row * PANEL, state, 4 * PANEL)


cdef inline void fill_rows(const Product *product, const MBlock *m_block, int64_t column, int columns,
                           float *state) noexcept nogil:
    """Give every row of the state its start values."""
    gather_columns(&product.start, m_block.problem, 0, column, columns, state)
    repeat_first_row(state, m_block.rows)


cdef inline void block_scales(const Product *product, const MBlock *m_block, int row, int rows, int64_t group,
                              int64_t column, float *products) noexcept nogil:
    cdef float a, b
    cdef int i
    memcpy(&b, element(&product.b_scales, m_block.problem, group, column // product.group), 4)
    for i in range(rows):
        memcpy(&a, element(&product.a_scales, m_block.problem, m_block.row + row + i, group), 4)
        products[i] = a * b


cdef int read_product(object job, int64_t problems, Product *product, list keep) except -1
cdef int locate(object operand, Matrix matrix, int64_t problems, int64_t lines, int64_t k, Location *to) except -1
cdef int read_row_ends(object given, int64_t problems, int64_t m, int64_t *ends) except -1
