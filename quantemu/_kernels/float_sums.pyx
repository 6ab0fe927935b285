"""The loops over k for floating-point operands. A packed M block holds, for each K block, a PackedRow for each row."""

from libc.math cimport NAN
from libc.stdint cimport int64_t, uint8_t, uint64_t
from libc.string cimport memset

from quantemu._kernels.micro cimport (
    BLOCK, KC_BLOCKS, FLOAT_KC, IEEE_MODE, PANEL, MR, TRUNCATING, TRUNCATING_MODE,
    Array, Matrix, Prefetch, PackedRow, ceil_div, element, plan_prefetch, prefetch_some, set_fp_mode
)
from quantemu._kernels.product cimport BY_BLOCK, MBlock, Product, block_scales, fill_rows, gather_columns, located

cdef enum:
    UNIT_SCALE = 127
    NAN_SCALE = 255
    PACKING_TURNS = 16  # of prefetching. A panel takes at least so many; with fewer, the bursts stall it.


cdef int64_t packed_row_size(int64_t k) noexcept nogil:
    return ceil_div(k, FLOAT_KC) * sizeof(PackedRow)


cdef size_t state_size(const Product *_product, int rows) noexcept nogil:
    """The running sums, then one tile of a group's sums."""
    return <size_t>(rows + MR) * PANEL * 4


cdef inline const char *first_scale(const Product *product, const Array *scales, int64_t problem, int64_t line,
                                    int64_t k) noexcept nogil:
    """Where a line's MX scales for the K block at `k` begin, or NULL if there are none."""
    if scales.data == NULL or product.kind == BY_BLOCK:
        return NULL
    return element(scales, problem, line, k // (2 * BLOCK))


cdef void pack_rows(const Product *product, const MBlock *m_block, int first, int end) noexcept nogil:
    cdef Matrix a = located(product.a, m_block.a)
    cdef uint8_t scales[KC_BLOCKS]
    cdef PackedRow *packed
    cdef int64_t pairs = product.a_scales.stride[2], slots = product.a_scales.stride[3]
    cdef const char *source
    cdef int row, count, i
    cdef int64_t k_block, k
    for k_block in range(ceil_div(product.k, FLOAT_KC)):
        k = k_block * FLOAT_KC
        count = <int>min(<int64_t>FLOAT_KC, product.k - k)
        for row in range(first, end):
            source = first_scale(product, &product.a_scales, m_block.problem, m_block.row + row, k)
            for i in range(KC_BLOCKS):
                scales[i] = (source[i // 2 * pairs + i % 2 * slots] if source != NULL and i * BLOCK < count
                             else UNIT_SCALE)
            packed = <PackedRow *>m_block.packed + k_block * m_block.rows + row
            product.kernels.read_float_row(&a, m_block.row + row, k, count, scales, packed)
            if m_block.kernel.floats.pack_a != NULL:
                m_block.kernel.floats.pack_a(&product.cube, <int>ceil_div(count, BLOCK), packed)


cdef void pack_panel(const Product *product, const MBlock *m_block, const Matrix *b, int64_t column, int columns,
                     int64_t k, int count, Prefetch *ahead, void *panel) noexcept nogil:
    cdef float weight_scales[KC_BLOCKS * PANEL]
    cdef int block, blocks = <int>ceil_div(count, BLOCK)
    product.kernels.fetch_float_panel(b, column, columns, k, count, panel)
    if product.weight_table != NULL:
        for block in range(blocks):
            gather_columns(&product.scales, m_block.problem, k // BLOCK + block, column, columns,
                           &weight_scales[block * PANEL])
        product.kernels.rescale_weights(product.weight_table, weight_scales, product.weight_scale_type, blocks, panel)
    product.kernels.fetch_panel_scales(first_scale(product, &product.b_scales, m_block.problem, column, k),
                                       &product.b_scales, columns, blocks, panel)
    product.kernels.pack_float_panel(m_block.kernel, &product.cube, blocks, ahead, panel)


cdef inline bint spare_is_nan(const Array *scales, int64_t problem, int64_t line, int64_t k) noexcept nogil:
    return (scales.data != NULL
            and <uint8_t>element(scales, problem, line, (k - 1) // (2 * BLOCK))[scales.stride[3]] == NAN_SCALE)


cdef void apply_spare_scales(const Product *product, const MBlock *m_block, int64_t column, int columns,
                             float *state) noexcept nogil:
    """The chip reads MX scales in pairs, so a NaN in the slot after an odd number of blocks reaches the sum."""
    cdef int row, i
    for row in range(m_block.rows):
        if spare_is_nan(&product.a_scales, m_block.problem, m_block.row + row, product.k):
            for i in range(columns):
                state[row * PANEL + i] = NAN
    for i in range(columns):
        if spare_is_nan(&product.b_scales, m_block.problem, column + i, product.k):
            for row in range(m_block.rows):
                state[row * PANEL + i] = NAN


cdef bint macro_kernel(const Product *product, const MBlock *m_block, int64_t column, int columns, int64_t k, int count,
                       bint in_range, Prefetch *ahead, void *panel, float *state) noexcept nogil:
    """Add one K block of a packed panel to the state. `in_range` and the result are as for `float_tiles`."""
    cdef const PackedRow *rows = <PackedRow *>m_block.packed + k // FLOAT_KC * m_block.rows
    cdef float row_scales[MR]
    cdef float *group_sums = state + m_block.rows * PANEL
    cdef int row = 0, height, blocks = <int>ceil_div(count, BLOCK)
    cdef bint stays_in_range = True
    cdef uint64_t mode = TRUNCATING_MODE if product.cube.accumulator == TRUNCATING else IEEE_MODE
    set_fp_mode(mode)
    while row < m_block.rows:
        height = <int>ceil_div(m_block.rows - row, ceil_div(m_block.rows - row, MR))  # eight rows as four and four
        prefetch_some(ahead)
        if product.kind == BY_BLOCK:
            memset(group_sums, 0, height * PANEL * 4)
            product.kernels.float_tiles(m_block.kernel, &product.cube, rows + row, height, panel, columns, blocks, True,
                                        group_sums)
            set_fp_mode(IEEE_MODE)
            block_scales(product, m_block, row, height, k // FLOAT_KC, column, row_scales)
            product.kernels.accumulate_block(group_sums, height, row_scales, state + row * PANEL)
            set_fp_mode(mode)
        else:
            stays_in_range &= product.kernels.float_tiles(m_block.kernel, &product.cube, rows + row, height, panel,
                                                          columns, blocks, in_range, state + row * PANEL)
        row += height
    set_fp_mode(IEEE_MODE)
    return stays_in_range


cdef void sum_panels(const Product *product, const MBlock *m_block, int64_t column, int columns, void *panel,
                     float *state) noexcept nogil:
    """Leave the M block's sums in `state`, PANEL to a row and `state_size` to a panel.

    The panels advance through k together, so that a matrix whose n is contiguous is read in long runs.
    """
    cdef Matrix b = located(product.b, m_block.b)
    cdef Prefetch ahead
    cdef size_t pitch = state_size(product, m_block.rows) // 4
    cdef int i, count, width, panels = <int>ceil_div(columns, PANEL), following
    cdef int turns = PACKING_TURNS + m_block.rows // MR
    cdef int64_t first, k = 0, next_k
    cdef bint was_in_range, in_range = False
    while k < product.k:
        count, was_in_range, in_range = <int>min(<int64_t>FLOAT_KC, product.k - k), in_range, True
        for i in range(panels):
            first, width = column + i * PANEL, min(<int>PANEL, columns - i * PANEL)
            following, next_k = (i + 1) % panels * PANEL, k if i + 1 < panels else k + count
            if k == 0:
                fill_rows(product, m_block, first, width, state + i * pitch)
            plan_prefetch(&ahead, &b, column + following, min(<int>PANEL, columns - following), next_k,
                          min(count, product.k - next_k), turns)
            pack_panel(product, m_block, &b, first, width, k, count, &ahead, panel)
            in_range &= macro_kernel(product, m_block, first, width, k, count, was_in_range, &ahead, panel,
                                     state + i * pitch)
            if k + count == product.k and product.kind != BY_BLOCK and ceil_div(product.k, BLOCK) % 2:
                apply_spare_scales(product, m_block, first, width, state + i * pitch)
        k += count
