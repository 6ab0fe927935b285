"""The loops over k for integer operands.

A packed band holds each chunk of k in turn, as one row after another, and then each group's row sums.
No chunk crosses the end of a segment. A row that is summed by halves packs as two.
"""

from libc.math cimport fabsf
from libc.stdint cimport INT32_MAX, INT32_MIN, int32_t, int64_t
from libc.string cimport memset

from quantemu._kernels.micro cimport (
    BLOCK, FOLD_ADD, FOLD_BLOCK, FOLD_OFFSET, FOLD_SPLIT, MAX_CHUNK, PANEL, WIDE_OPERANDS,
    Fold, FoldKind, Kernels, Matrix, Prefetch, RowSums, ThinRows, ceil_div, plan_prefetch, prefetch_some, round_up
)
from quantemu._kernels.product cimport (
    CHAINED, GROUP, SCALE_BLOCK, SHORTEST_GROUP, WHOLE, WITH_OFFSETS,
    Band, Product, block_scales, fill_rows, gather_columns, located, repeat_first_row
)

cdef enum:
    SAFE_K = 65536  # so many int8 products cannot overflow int32
    THIN_ROWS = 24  # above this, packing the weights pays
    LARGEST_GROUP_SUM = GROUP * 8 * 8  # of int4 products
    LARGEST_FLOAT16 = 65504
    WIDEST_ELEMENT = 4  # bytes, when packed: two halves of 16 bits
    MOST_PARTS = MAX_CHUNK // SHORTEST_GROUP  # groups in a chunk


cdef int64_t usual_row_size(int64_t k) noexcept nogil:
    """The most bytes that a row takes on any code path, unless it is cut into groups of unusual length."""
    return WIDEST_ELEMENT * (round_up(k, BLOCK) + sizeof(RowSums) * ceil_div(k, SCALE_BLOCK))


cdef inline int packed_rows(const Product *product, int rows) noexcept nogil:
    return 2 * rows if product.split else rows


cdef inline int64_t padded_length(const Product *product, int64_t k) noexcept nogil:
    """How many elements the first `k` of a row take when packed."""
    return k // product.segment * round_up(product.segment, BLOCK) + round_up(k % product.segment, BLOCK)


cdef inline int64_t groups_in(const Product *product, int64_t k) noexcept nogil:
    """How many RowSums the first `k` of a row have."""
    return (k // product.segment * ceil_div(product.segment, product.group)
            + ceil_div(k % product.segment, product.group))


cdef int64_t packed_row_size(const Product *product) noexcept nogil:
    return packed_rows(product, 1) * (product.width * padded_length(product, product.k)
                                      + sizeof(RowSums) * groups_in(product, product.k))


cdef size_t state_size(const Product *product, int rows) noexcept nogil:
    """The running sums, then room for the 64-bit totals of a long k or the sums of a segment."""
    cdef bint extra = product.k > SAFE_K or product.by_segment
    return <size_t>packed_rows(product, rows) * PANEL * (12 if extra else 4)


cdef inline char *chunk_start(const Product *product, const Band *band, int64_t k) noexcept nogil:
    return band.packed + padded_length(product, k) * packed_rows(product, band.rows) * product.width


cdef inline RowSums *row_sums(const Product *product, const Band *band, int64_t k) noexcept nogil:
    """The sums of the group that begins at `k`, one for each packed row."""
    return <RowSums *>chunk_start(product, band, product.k) + groups_in(product, k) * packed_rows(product, band.rows)


cdef inline bint is_thin(const Product *product, const Band *band) noexcept nogil:
    cdef const Matrix *b = &product.b
    return (product.kind == WHOLE and band.rows <= THIN_ROWS and product.k <= SAFE_K and product.k % 64 == 0
            and b.k_is_inner and b.inner_stride == 1 and not b.block and not b.is_nibble)


cdef bint is_streamed(const Product *product, int64_t rows) noexcept nogil:
    """Whether whole panels get their sums from `stream_panels`, before `sum_panel` finishes each."""
    cdef const Matrix *b = &product.b
    return (not product.floats and product.kind == WHOLE and rows <= product.kernels.stream_rows
            and product.k <= SAFE_K and product.k % BLOCK == 0 and not b.k_is_inner and b.inner_stride == 1
            and (not b.block or b.block == b.outer_stride == BLOCK) and not b.is_nibble)


cdef void pack_rows(const Product *product, const Band *band, int first, int end) noexcept nogil:
    cdef const Kernels *kernels = product.kernels
    cdef Matrix a = located(product.a, band.a)
    cdef int row, count
    cdef int64_t k
    cdef char *packed
    cdef RowSums *sums
    cdef bint thin = is_thin(product, band)
    for row in range(first, end):
        k = 0
        while k < product.k:
            count = <int>min(product.chunk, product.k - k, product.segment - k % product.segment)
            packed = chunk_start(product, band, k) + packed_rows(product, row) * round_up(count, BLOCK) * product.width
            sums = row_sums(product, band, k) + packed_rows(product, row)
            if thin:
                kernels.pack_thin_row(&a, band.row + row, k, count, packed, sums)
            else:
                kernels.pack_integer_row(product.packing, &a, band.row + row, k, count, product.group,
                                         product.split, packed, sums, packed_rows(product, band.rows))
            k += count


cdef struct GroupColumns:
    float scales[PANEL]
    float offsets[PANEL]
    int32_t shifts[PANEL]


cdef void load_group(const Product *product, const Band *band, int64_t group, int64_t column, int columns,
                     GroupColumns *values, Fold *fold) noexcept nogil:
    cdef int i
    gather_columns(&product.scales, band.problem, group, column, columns, values.scales)
    gather_columns(&product.offsets, band.problem, group, column, columns, values.offsets)
    gather_columns(&product.shifts, band.problem, group, column, columns, values.shifts)
    fold.scales, fold.offsets, fold.saturate, fold.wide = values.scales, values.offsets, product.saturate, product.wide
    fold.shifts = &values.shifts[0] if product.shifts.data != NULL else NULL
    fold.moderate = product.kind == CHAINED and fold.shifts == NULL and product.packing != WIDE_OPERANDS
    for i in range(PANEL if fold.moderate else 0):
        fold.moderate &= fabsf(values.scales[i]) * LARGEST_GROUP_SUM <= LARGEST_FLOAT16


cdef void sweep(const Product *product, const Band *band, int64_t column, int columns, int64_t start, int64_t end,
                FoldKind kind, void *panel, float *state) noexcept nogil:
    """Fold the products from k = `start` to `end` into the state."""
    cdef const Kernels *kernels = product.kernels
    cdef Matrix b = located(product.b, band.b)
    cdef Prefetch ahead
    cdef Fold folds[MOST_PARTS]
    cdef GroupColumns values[MOST_PARTS]
    cdef int rows = packed_rows(product, band.rows), tallest = kernels.integer_rows[<int>product.packing]
    cdef int tiles = <int>ceil_div(rows, tallest)
    cdef int length = product.group, count, padded, part, parts, tile, row, height
    cdef int64_t group, k = start
    cdef const char *packed
    cdef const RowSums *sums
    while k < end:
        count = <int>min(product.chunk, end - k)
        padded, parts = <int>round_up(count, BLOCK), <int>ceil_div(count, length)
        kernels.pack_integer_panel(product.packing, &b, column, columns, k, count, panel)
        plan_prefetch(&ahead, &b, column, columns, k + count, min(count, end - k - count), parts * tiles)
        group, packed, sums = k // length, chunk_start(product, band, k), row_sums(product, band, k)
        for part in range(parts):
            folds[part].kind, folds[part].first = kind, k == start
            if kind == FOLD_OFFSET or kind == FOLD_SPLIT:
                load_group(product, band, group + part, column, columns, &values[part], &folds[part])
        for tile in range(tiles):
            row = tile * tallest
            height = min(tallest, rows - row)
            for part in range(parts):
                if kind == FOLD_BLOCK:
                    block_scales(product, band, row, height, group + part, column, folds[part].row_scales)
                prefetch_some(&ahead)
                kernels.integer_tile(
                    product.packing, packed + <int64_t>row * padded * product.width, padded, sums + part * rows + row,
                    height, panel, columns, part * length, min(length, padded - part * length), &folds[part],
                    state + row * PANEL)
        k += count


cdef void stream_panels(const Product *product, const Band *band, int64_t column, int panels,
                        float *state) noexcept nogil:
    cdef ThinRows rows = ThinRows(band.packed, row_sums(product, band, 0), band.rows, <int>product.k)
    cdef Matrix b = located(product.b, band.b)
    product.kernels.stream_product(&rows, &b, column, panels, <int32_t *>state)


cdef void sum_whole(const Product *product, const Band *band, int64_t column, int columns, void *panel,
                    float *state) noexcept nogil:
    cdef Fold fold
    cdef GroupColumns values
    cdef int32_t bias[PANEL]
    cdef int32_t *sums = <int32_t *>state
    cdef int64_t *totals = <int64_t *>(state + band.rows * PANEL)
    cdef ThinRows thin
    cdef int64_t part
    cdef int i
    cdef bint add_bias = product.start.data != NULL
    fold.shifts = NULL
    gather_columns(&product.start, band.problem, 0, column, columns, bias)
    if is_thin(product, band):
        thin = ThinRows(band.packed, row_sums(product, band, 0), band.rows, <int>product.k)
        product.kernels.thin_product(&thin, band.b.data + band.b.start + column * product.b.outer_stride,
                                     product.b.outer_stride, columns, sums)
    elif product.k <= SAFE_K:
        if columns < PANEL or not is_streamed(product, band.rows):
            sweep(product, band, column, columns, 0, product.k, FOLD_ADD, panel, state)
    else:
        for i in range(band.rows * PANEL):
            totals[i] = bias[i % PANEL]
        add_bias = False
        for part in range(ceil_div(product.k, SAFE_K)):
            sweep(product, band, column, columns, part * SAFE_K, min((part + 1) * SAFE_K, product.k), FOLD_ADD,
                  panel, state)
            for i in range(band.rows * PANEL):
                totals[i] += sums[i]
        for i in range(band.rows * PANEL):
            sums[i] = <int32_t>max(<int64_t>INT32_MIN, min(<int64_t>INT32_MAX, totals[i]))
    if product.shifts.data != NULL:
        load_group(product, band, 0, column, columns, &values, &fold)
    product.kernels.finish_integers(state, band.rows, &bias[0] if add_bias else NULL, fold.shifts,
                                    not product.keep_integers)


cdef void sum_chain(const Product *product, const Band *band, int64_t column, int columns, void *panel,
                    float *state) noexcept nogil:
    cdef Fold fold
    cdef GroupColumns values
    cdef int i, rows = packed_rows(product, band.rows)
    cdef int64_t group, length = product.segment
    cdef float *sums = state + rows * PANEL
    for i in range(PANEL):
        state[i] = -0.0  # the first group's term then arrives unchanged
    repeat_first_row(state, rows)
    if product.by_segment:
        for group in range(ceil_div(product.k, length)):
            sweep(product, band, column, columns, group * length, min((group + 1) * length, product.k), FOLD_ADD, panel,
                  sums)
            load_group(product, band, group, column, columns, &values, &fold)
            product.kernels.fold_split(<int32_t *>sums, rows, &fold, state)
    else:
        sweep(product, band, column, columns, 0, product.k, FOLD_SPLIT, panel, state)
    if product.split:
        product.kernels.join_halves(state, band.rows, state)


cdef void sum_panel(const Product *product, const Band *band, int64_t column, int columns, void *panel,
                    float *state) noexcept nogil:
    """Leave the band's sums with one panel of columns in `state`, PANEL to a row."""
    if columns < PANEL:  # strips past the last column are never written
        memset(state, 0, state_size(product, band.rows))
    if product.kind == WHOLE:
        sum_whole(product, band, column, columns, panel, state)
    elif product.kind == CHAINED:
        sum_chain(product, band, column, columns, panel, state)
    else:
        fill_rows(product, band, column, columns, state)
        sweep(product, band, column, columns, 0, product.k, FOLD_OFFSET if product.kind == WITH_OFFSETS else FOLD_BLOCK,
              panel, state)
