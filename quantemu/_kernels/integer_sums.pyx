"""The loops over k for integer operands.

A packed M block holds each K block in turn, as one row after another, and then each group's row sums.
No K block crosses the end of a segment.
"""

from libc.math cimport fabsf
from libc.stdint cimport INT32_MAX, INT32_MIN, int32_t, int64_t, uint8_t
from libc.string cimport memset

from quantemu._kernels.micro cimport (
    ACCUMULATE_BLOCK, ACCUMULATE_CHAIN, ACCUMULATE_OFFSET, ACCUMULATE_SUM, BLOCK, INT4_OPERANDS, MAX_KC, PANEL, SAFE_K,
    Accumulation, AccumulationKind, GemmKernel, GemvRows, Matrix, Prefetch, RowSums,
    ceil_div, plan_prefetch, prefetch_some, round_up
)
from quantemu._kernels.product cimport (
    CHAINED, SHORTEST_GROUP, SHORTEST_KC, WHOLE, WITH_OFFSETS,
    MBlock, Product, block_scales, fill_rows, gather_columns, gemv_segment, located, packed_rows, repeat_first_row
)

cdef enum:
    LARGEST_GROUP_SUM = SHORTEST_KC * 8 * 8  # of int4 products
    LARGEST_FLOAT16 = 65504
    WIDEST_ELEMENT = 4  # bytes, when packed: two halves of 16 bits
    USUAL_GROUP = 128  # the shortest but for a chain's
    MOST_PARTS = MAX_KC // SHORTEST_GROUP  # groups in a K block
    ACTIVATION_SHIFT = 8  # what splitting takes off a row's elements

cdef uint8_t ONE = 1


cdef int64_t usual_row_size(int64_t k) noexcept nogil:
    """The most bytes that a row takes on any code path, unless it is cut into groups of unusual length."""
    return WIDEST_ELEMENT * (round_up(k, BLOCK) + sizeof(RowSums) * ceil_div(k, USUAL_GROUP))


cdef inline int64_t segment_of(const Product *product, const GemmKernel *kernel) noexcept nogil:
    return product.segment if kernel.integer.gemv == NULL else gemv_segment(product) or product.k


cdef inline int64_t padded_length(const Product *product, const GemmKernel *kernel, int64_t k) noexcept nogil:
    """How many elements the first `k` of a row take when packed."""
    cdef int64_t segment = segment_of(product, kernel)
    return k // segment * round_up(segment, BLOCK) + round_up(k % segment, BLOCK)


cdef inline int group_length(const Product *product, const GemmKernel *kernel) noexcept nogil:
    return product.group or kernel.kc


cdef inline int64_t groups_in(const Product *product, const GemmKernel *kernel, int64_t k) noexcept nogil:
    """How many RowSums the first `k` of a row have."""
    cdef int64_t length = group_length(product, kernel), segment = segment_of(product, kernel)
    return k // segment * ceil_div(segment, length) + ceil_div(k % segment, length)


cdef int64_t packed_row_size(const Product *product, const GemmKernel *kernel) noexcept nogil:
    return packed_rows(product, 1) * (kernel.integer.width * padded_length(product, kernel, product.k)
                                      + sizeof(RowSums) * groups_in(product, kernel, product.k))


cdef size_t state_size(const Product *product, int rows) noexcept nogil:
    """The running sums, then room for the 64-bit totals of a long k, or for a chain's group sums and correction."""
    return <size_t>packed_rows(product, rows) * PANEL * (12 if product.k > SAFE_K or product.kind == CHAINED else 4)


cdef inline int32_t *group_sums(const Product *product, const MBlock *m_block, float *state) noexcept nogil:
    return <int32_t *>state + packed_rows(product, m_block.rows) * PANEL


cdef inline double *corrections(const Product *product, const MBlock *m_block, float *state) noexcept nogil:
    return <double *>(state + 2 * packed_rows(product, m_block.rows) * PANEL)


cdef inline char *k_block_start(const Product *product, const MBlock *m_block, int64_t k) noexcept nogil:
    cdef int64_t elements = padded_length(product, m_block.kernel, k) * packed_rows(product, m_block.rows)
    return m_block.packed + elements * m_block.kernel.integer.width


cdef inline RowSums *row_sums(const Product *product, const MBlock *m_block, int64_t k) noexcept nogil:
    """The sums of the group that begins at `k`, one for each packed row."""
    cdef RowSums *first = <RowSums *>k_block_start(product, m_block, product.k)
    return first + groups_in(product, m_block.kernel, k) * packed_rows(product, m_block.rows)


cdef void pack_row(const Product *product, const MBlock *m_block, const Matrix *a, int row, bint split) noexcept nogil:
    cdef const GemmKernel *kernel = m_block.kernel
    cdef int64_t k = 0, pitch, place = row << product.split, segment = segment_of(product, kernel)
    cdef int count
    while k < product.k:
        count = <int>min(kernel.kc, product.k - k, segment - k % segment)
        pitch = round_up(count, BLOCK) * kernel.integer.width
        kernel.integer.pack_a(a, m_block.row + row, k, count, group_length(product, kernel), split,
                              k_block_start(product, m_block, k) + place * pitch,
                              row_sums(product, m_block, k) + place, packed_rows(product, m_block.rows))
        k += count


cdef void pack_rows(const Product *product, const MBlock *m_block, int first, int end) noexcept nogil:
    cdef Matrix a = located(product.a, m_block.a), ones = Matrix(&ONE, 0, 0, 0, 0, 0, 8, False, False, False)
    cdef int row
    for row in range(first, end):
        pack_row(product, m_block, &a, row, product.split)
    if product.corrected and first == 0:
        pack_row(product, m_block, &ones, m_block.rows, False)


cdef struct GroupColumns:
    float scales[PANEL]
    float offsets[PANEL]
    int32_t shifts[PANEL]


cdef void load_group(const Product *product, const MBlock *m_block, int64_t group, int64_t column, int columns,
                     GroupColumns *values, Accumulation *how) noexcept nogil:
    how.scales, how.offsets, how.shifts = values.scales, values.offsets, NULL
    how.saturate, how.wide = product.saturate, product.wide
    gather_columns(&product.scales, m_block.problem, group, column, columns, values.scales)
    if product.offsets.data != NULL:
        gather_columns(&product.offsets, m_block.problem, group, column, columns, values.offsets)
    if product.shifts.data != NULL:
        gather_columns(&product.shifts, m_block.problem, group, column, columns, values.shifts)
        how.shifts = values.shifts


cdef bint is_in_range(const Product *product, const Accumulation *how) noexcept nogil:
    cdef bint in_range = product.kind == CHAINED and how.shifts == NULL and product.operands == INT4_OPERANDS
    cdef int i
    for i in range(PANEL if in_range else 0):
        in_range &= fabsf(how.scales[i]) * LARGEST_GROUP_SUM <= LARGEST_FLOAT16
    return in_range


cdef void macro_kernel(const Product *product, const MBlock *m_block, int64_t column, int columns, int64_t start,
                       int64_t end, AccumulationKind kind, void *panel, float *state) noexcept nogil:
    """Accumulate the products from k = `start` to `end` in the state."""
    cdef const GemmKernel *kernel = m_block.kernel
    cdef Matrix b = located(product.b, m_block.b)
    cdef Prefetch ahead
    cdef Accumulation hows[MOST_PARTS]
    cdef GroupColumns values[MOST_PARTS]
    cdef Accumulation alone
    cdef bint ones_apart = product.corrected and kind == ACCUMULATE_CHAIN
    cdef int all_rows = <int>packed_rows(product, m_block.rows), rows = all_rows - ones_apart
    cdef int tiles = <int>ceil_div(rows, kernel.mr)
    cdef int length = group_length(product, kernel), count, padded, part, parts, tile, row, height
    cdef int64_t group, k = start
    cdef const char *packed
    cdef const RowSums *sums
    alone.kind, alone.first = ACCUMULATE_SUM, True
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
                hows[part].in_range = is_in_range(product, &hows[part])
        for tile in range(tiles):
            row = tile * kernel.mr
            height = min(kernel.mr, rows - row)
            for part in range(parts):
                if kind == ACCUMULATE_BLOCK:
                    block_scales(product, m_block, row, height, group + part, column, hows[part].row_scales)
                prefetch_some(&ahead)
                kernel.integer.tile(
                    packed + <int64_t>row * padded * kernel.integer.width, padded, sums + part * all_rows + row,
                    height, panel, columns, part * length, min(length, padded - part * length), &hows[part],
                    state + row * PANEL)
        for part in range(parts if ones_apart else 0):
            kernel.integer.tile(
                packed + <int64_t>rows * padded * kernel.integer.width, padded, sums + part * all_rows + rows, 1, panel,
                columns, part * length, min(length, padded - part * length), &alone, state + rows * PANEL)
            product.kernels.add_to_corrections(<int32_t *>state + rows * PANEL, values[part].scales,
                                               corrections(product, m_block, state))
        k += count


cdef void sum_segment(const Product *product, const MBlock *m_block, int64_t column, int columns, int64_t start,
                      int64_t end, void *panel, int32_t *sums) noexcept nogil:
    """Set `sums` to the exact sums from k = `start` to `end`. Only a GEMV kernel is given more than one panel."""
    if m_block.kernel.integer.gemv == NULL:
        macro_kernel(product, m_block, column, columns, start, end, ACCUMULATE_SUM, panel, <float *>sums)
        return
    cdef GemvRows rows = GemvRows(k_block_start(product, m_block, start), row_sums(product, m_block, start),
                                  <int>packed_rows(product, m_block.rows), <int>(end - start), start, product.k)
    cdef Matrix b = located(product.b, m_block.b)
    m_block.kernel.integer.gemv(&rows, &b, column, columns, sums, state_size(product, m_block.rows) // 4)


cdef void sum_long_rows(const Product *product, const MBlock *m_block, int64_t column, int columns, void *panel,
                        int32_t *sums) noexcept nogil:
    """Add up parts of k that cannot overflow, and the bias, and clamp only their total."""
    cdef int32_t bias[PANEL]
    cdef int64_t *totals = <int64_t *>(sums + m_block.rows * PANEL)
    cdef int64_t part
    cdef int i
    gather_columns(&product.start, m_block.problem, 0, column, columns, bias)
    for i in range(m_block.rows * PANEL):
        totals[i] = bias[i % PANEL]
    for part in range(ceil_div(product.k, SAFE_K)):
        sum_segment(product, m_block, column, columns, part * SAFE_K, min((part + 1) * SAFE_K, product.k), panel, sums)
        for i in range(m_block.rows * PANEL):
            totals[i] += sums[i]
    for i in range(m_block.rows * PANEL):
        sums[i] = <int32_t>max(<int64_t>INT32_MIN, min(<int64_t>INT32_MAX, totals[i]))


cdef void sum_whole(const Product *product, const MBlock *m_block, int64_t column, int columns, void *panel,
                    float *state) noexcept nogil:
    cdef int32_t bias[PANEL]
    cdef int32_t shifts[PANEL]
    cdef int p, count
    cdef bint add_bias = product.start.data != NULL and product.k <= SAFE_K, shift = product.shifts.data != NULL
    if product.k <= SAFE_K:
        sum_segment(product, m_block, column, columns, 0, product.k, panel, <int32_t *>state)
    else:
        sum_long_rows(product, m_block, column, columns, panel, <int32_t *>state)
    for p in range(ceil_div(columns, PANEL)):
        count = min(<int>PANEL, columns - p * PANEL)
        if add_bias:
            gather_columns(&product.start, m_block.problem, 0, column + p * PANEL, count, bias)
        if shift:
            gather_columns(&product.shifts, m_block.problem, 0, column + p * PANEL, count, shifts)
        product.kernels.finish_integers(state, m_block.rows, &bias[0] if add_bias else NULL,
                                        &shifts[0] if shift else NULL, not product.keep_integers)
        state += state_size(product, m_block.rows) // 4


cdef void add_group(const Product *product, const MBlock *m_block, int64_t group, int64_t column, int columns,
                    float *state) noexcept nogil:
    """Add a group's sums to a panel's chains."""
    cdef Accumulation how
    cdef GroupColumns values
    cdef int32_t *sums = group_sums(product, m_block, state)
    cdef int rows = m_block.rows << product.split
    load_group(product, m_block, group, column, columns, &values, &how)
    product.kernels.accumulate_chain(sums, rows, &how, state)
    if product.corrected:
        product.kernels.add_to_corrections(sums + rows * PANEL, values.scales, corrections(product, m_block, state))


cdef void join_halves(const Product *product, const MBlock *m_block, int64_t column, int columns,
                      float *state) noexcept nogil:
    cdef float offsets[PANEL]
    cdef double *totals = corrections(product, m_block, state)
    cdef int i
    if product.corrected:
        gather_columns(&product.start, m_block.problem, 0, column, columns, offsets)
        for i in range(PANEL):
            offsets[i] = <float>(<double>ACTIVATION_SHIFT * totals[i] + offsets[i])
    product.kernels.join_halves(state, m_block.rows, &offsets[0] if product.corrected else NULL)


cdef void sum_chain(const Product *product, const MBlock *m_block, int64_t column, int columns, void *panel,
                    float *state) noexcept nogil:
    cdef int64_t group, length = segment_of(product, m_block.kernel), pitch = state_size(product, m_block.rows) // 4
    cdef int i, p, panels = <int>ceil_div(columns, PANEL)
    for p in range(panels):
        for i in range(PANEL):
            state[p * pitch + i] = -0.0  # the first group's term then arrives unchanged
        repeat_first_row(state + p * pitch, m_block.rows << product.split)
        if product.corrected:
            memset(corrections(product, m_block, state + p * pitch), 0, PANEL * sizeof(double))
    if product.by_segment or m_block.kernel.integer.gemv != NULL:
        for group in range(ceil_div(product.k, length)):
            sum_segment(product, m_block, column, columns, group * length, min((group + 1) * length, product.k), panel,
                        group_sums(product, m_block, state))
            for p in range(panels):
                add_group(product, m_block, group, column + p * PANEL, min(<int>PANEL, columns - p * PANEL),
                          state + p * pitch)
    else:
        macro_kernel(product, m_block, column, columns, 0, product.k, ACCUMULATE_CHAIN, panel, state)
    for p in range(panels if product.split else 0):
        join_halves(product, m_block, column + p * PANEL, min(<int>PANEL, columns - p * PANEL), state + p * pitch)


cdef void sum_panels(const Product *product, const MBlock *m_block, int64_t column, int columns, void *panel,
                     float *state) noexcept nogil:
    """Leave the M block's sums in `state`, PANEL to a row and `state_size` to a panel."""
    cdef size_t size = state_size(product, m_block.rows)
    if columns % PANEL:  # micro-panels past the last column are never written
        memset(<char *>state + columns // PANEL * size, 0, size)
    if product.kind == WHOLE:
        sum_whole(product, m_block, column, columns, panel, state)
    elif product.kind == CHAINED:
        sum_chain(product, m_block, column, columns, panel, state)
    else:
        fill_rows(product, m_block, column, columns, state)
        macro_kernel(product, m_block, column, columns, 0, product.k,
                     ACCUMULATE_OFFSET if product.kind == WITH_OFFSETS else ACCUMULATE_BLOCK, panel, state)
