"""The loops over k for integer operands.

A packed M block holds each K block in turn, as one row after another, and then each group's row sums.
No K block crosses the end of a segment. A row that is summed by halves packs as two.
"""

from libc.math cimport fabsf
from libc.stdint cimport INT32_MAX, INT32_MIN, int32_t, int64_t
from libc.string cimport memset

from quantemu._kernels.micro cimport (
    ACCUMULATE_BLOCK, ACCUMULATE_CHAIN, ACCUMULATE_OFFSET, ACCUMULATE_SUM, BLOCK, INT4_OPERANDS, MAX_KC, PANEL, SAFE_K,
    Accumulation, AccumulationKind, GemmKernel, GemvRows, Matrix, Prefetch, RowSums,
    ceil_div, plan_prefetch, prefetch_some, round_up
)
from quantemu._kernels.product cimport (
    CHAINED, SHORTEST_GROUP, SHORTEST_KC, WHOLE, WITH_OFFSETS,
    MBlock, Product, block_scales, fill_rows, gather_columns, located, repeat_first_row
)

cdef enum:
    LARGEST_GROUP_SUM = SHORTEST_KC * 8 * 8  # of int4 products
    LARGEST_FLOAT16 = 65504
    WIDEST_ELEMENT = 4  # bytes, when packed: two halves of 16 bits
    USUAL_GROUP = 128  # the shortest but for a chain's
    MOST_PARTS = MAX_KC // SHORTEST_GROUP  # groups in a K block


cdef int64_t usual_row_size(int64_t k) noexcept nogil:
    """The most bytes that a row takes on any code path, unless it is cut into groups of unusual length."""
    return WIDEST_ELEMENT * (round_up(k, BLOCK) + sizeof(RowSums) * ceil_div(k, USUAL_GROUP))


cdef inline int packed_rows(const Product *product, int rows) noexcept nogil:
    return 2 * rows if product.split else rows


cdef inline int64_t padded_length(const Product *product, int64_t k) noexcept nogil:
    """How many elements the first `k` of a row take when packed."""
    return k // product.segment * round_up(product.segment, BLOCK) + round_up(k % product.segment, BLOCK)


cdef inline int group_length(const Product *product, const GemmKernel *kernel) noexcept nogil:
    return product.group or kernel.kc


cdef inline int64_t groups_in(const Product *product, const GemmKernel *kernel, int64_t k) noexcept nogil:
    """How many RowSums the first `k` of a row have."""
    cdef int length = group_length(product, kernel)
    return k // product.segment * ceil_div(product.segment, length) + ceil_div(k % product.segment, length)


cdef int64_t packed_row_size(const Product *product, const GemmKernel *kernel) noexcept nogil:
    return packed_rows(product, 1) * (kernel.integer.width * padded_length(product, product.k)
                                      + sizeof(RowSums) * groups_in(product, kernel, product.k))


cdef size_t state_size(const Product *product, int rows) noexcept nogil:
    """The running sums, then room for the 64-bit totals of a long k or the sums of a segment."""
    cdef bint extra = product.k > SAFE_K or product.by_segment
    return <size_t>packed_rows(product, rows) * PANEL * (12 if extra else 4)


cdef inline char *k_block_start(const Product *product, const MBlock *m_block, int64_t k) noexcept nogil:
    cdef int64_t elements = padded_length(product, k) * packed_rows(product, m_block.rows)
    return m_block.packed + elements * m_block.kernel.integer.width


cdef inline RowSums *row_sums(const Product *product, const MBlock *m_block, int64_t k) noexcept nogil:
    """The sums of the group that begins at `k`, one for each packed row."""
    cdef RowSums *first = <RowSums *>k_block_start(product, m_block, product.k)
    return first + groups_in(product, m_block.kernel, k) * packed_rows(product, m_block.rows)


cdef void pack_rows(const Product *product, const MBlock *m_block, int first, int end) noexcept nogil:
    cdef const GemmKernel *kernel = m_block.kernel
    cdef Matrix a = located(product.a, m_block.a)
    cdef int row, count
    cdef int64_t k, pitch
    for row in range(first, end):
        k = 0
        while k < product.k:
            count = <int>min(kernel.kc, product.k - k, product.segment - k % product.segment)
            pitch = round_up(count, BLOCK) * kernel.integer.width
            kernel.integer.pack_a(&a, m_block.row + row, k, count, group_length(product, kernel), product.split,
                                  k_block_start(product, m_block, k) + packed_rows(product, row) * pitch,
                                  row_sums(product, m_block, k) + packed_rows(product, row),
                                  packed_rows(product, m_block.rows))
            k += count


cdef struct GroupColumns:
    float scales[PANEL]
    float offsets[PANEL]
    int32_t shifts[PANEL]


cdef void load_group(const Product *product, const MBlock *m_block, int64_t group, int64_t column, int columns,
                     GroupColumns *values, Accumulation *how) noexcept nogil:
    cdef int i
    gather_columns(&product.scales, m_block.problem, group, column, columns, values.scales)
    gather_columns(&product.offsets, m_block.problem, group, column, columns, values.offsets)
    gather_columns(&product.shifts, m_block.problem, group, column, columns, values.shifts)
    how.scales, how.offsets, how.saturate, how.wide = values.scales, values.offsets, product.saturate, product.wide
    how.shifts = &values.shifts[0] if product.shifts.data != NULL else NULL
    how.in_range = product.kind == CHAINED and how.shifts == NULL and product.operands == INT4_OPERANDS
    for i in range(PANEL if how.in_range else 0):
        how.in_range &= fabsf(values.scales[i]) * LARGEST_GROUP_SUM <= LARGEST_FLOAT16


cdef void macro_kernel(const Product *product, const MBlock *m_block, int64_t column, int columns, int64_t start,
                       int64_t end, AccumulationKind kind, void *panel, float *state) noexcept nogil:
    """Accumulate the products from k = `start` to `end` in the state."""
    cdef const GemmKernel *kernel = m_block.kernel
    cdef Matrix b = located(product.b, m_block.b)
    cdef Prefetch ahead
    cdef Accumulation hows[MOST_PARTS]
    cdef GroupColumns values[MOST_PARTS]
    cdef int rows = packed_rows(product, m_block.rows), tiles = <int>ceil_div(rows, kernel.mr)
    cdef int length = group_length(product, kernel), count, padded, part, parts, tile, row, height
    cdef int64_t group, k = start
    cdef const char *packed
    cdef const RowSums *sums
    while k < end:
        count = <int>min(kernel.kc, end - k)
        padded, parts = <int>round_up(count, BLOCK), <int>ceil_div(count, length)
        kernel.integer.pack_b(&b, column, columns, k, count, panel)
        plan_prefetch(&ahead, &b, column, columns, k + count, min(count, end - k - count), parts * tiles)
        group, packed, sums = k // length, k_block_start(product, m_block, k), row_sums(product, m_block, k)
        for part in range(parts):
            hows[part].kind, hows[part].first = kind, k == start
            if kind == ACCUMULATE_OFFSET or kind == ACCUMULATE_CHAIN:
                load_group(product, m_block, group + part, column, columns, &values[part], &hows[part])
        for tile in range(tiles):
            row = tile * kernel.mr
            height = min(kernel.mr, rows - row)
            for part in range(parts):
                if kind == ACCUMULATE_BLOCK:
                    block_scales(product, m_block, row, height, group + part, column, hows[part].row_scales)
                prefetch_some(&ahead)
                kernel.integer.tile(
                    packed + <int64_t>row * padded * kernel.integer.width, padded, sums + part * rows + row,
                    height, panel, columns, part * length, min(length, padded - part * length), &hows[part],
                    state + row * PANEL)
        k += count


cdef void sum_whole(const Product *product, const MBlock *m_block, int64_t column, int columns, bint is_summed,
                    void *panel, float *state) noexcept nogil:
    cdef Accumulation how
    cdef GroupColumns values
    cdef int32_t bias[PANEL]
    cdef int32_t *sums = <int32_t *>state
    cdef int64_t *totals = <int64_t *>(state + m_block.rows * PANEL)
    cdef int64_t part
    cdef int i
    cdef bint add_bias = product.start.data != NULL
    how.shifts = NULL
    gather_columns(&product.start, m_block.problem, 0, column, columns, bias)
    if product.k <= SAFE_K:
        if not is_summed:
            macro_kernel(product, m_block, column, columns, 0, product.k, ACCUMULATE_SUM, panel, state)
    else:
        for i in range(m_block.rows * PANEL):
            totals[i] = bias[i % PANEL]
        add_bias = False
        for part in range(ceil_div(product.k, SAFE_K)):
            macro_kernel(product, m_block, column, columns, part * SAFE_K, min((part + 1) * SAFE_K, product.k),
                         ACCUMULATE_SUM, panel, state)
            for i in range(m_block.rows * PANEL):
                totals[i] += sums[i]
        for i in range(m_block.rows * PANEL):
            sums[i] = <int32_t>max(<int64_t>INT32_MIN, min(<int64_t>INT32_MAX, totals[i]))
    if product.shifts.data != NULL:
        load_group(product, m_block, 0, column, columns, &values, &how)
    product.kernels.finish_integers(state, m_block.rows, &bias[0] if add_bias else NULL, how.shifts,
                                    not product.keep_integers)


cdef void sum_chain(const Product *product, const MBlock *m_block, int64_t column, int columns, void *panel,
                    float *state) noexcept nogil:
    cdef Accumulation how
    cdef GroupColumns values
    cdef int i, rows = packed_rows(product, m_block.rows)
    cdef int64_t group, length = product.segment
    cdef float *sums = state + rows * PANEL
    for i in range(PANEL):
        state[i] = -0.0  # the first group's term then arrives unchanged
    repeat_first_row(state, rows)
    if product.by_segment:
        for group in range(ceil_div(product.k, length)):
            macro_kernel(product, m_block, column, columns, group * length, min((group + 1) * length, product.k),
                         ACCUMULATE_SUM, panel, sums)
            load_group(product, m_block, group, column, columns, &values, &how)
            product.kernels.accumulate_chain(<int32_t *>sums, rows, &how, state)
    else:
        macro_kernel(product, m_block, column, columns, 0, product.k, ACCUMULATE_CHAIN, panel, state)
    if product.split:
        product.kernels.join_halves(state, m_block.rows, state)


cdef void sum_panels(const Product *product, const MBlock *m_block, int64_t column, int columns, void *panel,
                     float *state) noexcept nogil:
    """Leave the M block's sums in `state`, PANEL to a row and `state_size` to a panel."""
    cdef const GemmKernel *kernel = m_block.kernel
    cdef GemvRows rows = GemvRows(m_block.packed, row_sums(product, m_block, 0), m_block.rows, <int>product.k)
    cdef Matrix b = located(product.b, m_block.b)
    cdef size_t size = state_size(product, m_block.rows)
    cdef int first = 0, count, summed = columns - columns % kernel.nr if kernel.integer.gemv != NULL else 0
    if columns % PANEL:  # micro-panels past the last column are never written
        memset(<char *>state + columns // PANEL * size, 0, size)
    if summed:
        kernel.integer.gemv(&rows, &b, column, summed, <int32_t *>state)
    while first < columns:
        count = min(<int>PANEL, columns - first)
        if product.kind == WHOLE:
            sum_whole(product, m_block, column + first, count, first < summed, panel, state)
        elif product.kind == CHAINED:
            sum_chain(product, m_block, column + first, count, panel, state)
        else:
            fill_rows(product, m_block, column + first, count, state)
            macro_kernel(product, m_block, column + first, count, 0, product.k,
                         ACCUMULATE_OFFSET if product.kind == WITH_OFFSETS else ACCUMULATE_BLOCK, panel, state)
        first += PANEL
        state += size // 4
