"""The loops over k for floating-point operands. A packed band holds, for each chunk of k, a RowChunk for each row."""

from libc.math cimport NAN
from libc.stdint cimport int64_t, uint8_t, uint64_t
from libc.string cimport memset

from quantemu._kernels.micro cimport (
    BLOCK, CHUNK_BLOCKS, FLOAT_CHUNK, IEEE_MODE, PANEL, TILE_ROWS, TRUNCATING, TRUNCATING_MODE,
    Array, Kernels, Matrix, Prefetch, RowChunk, ceil_div, element, plan_prefetch, prefetch_some, set_fp_mode
)
from quantemu._kernels.product cimport BY_BLOCK, Band, Product, block_scales, fill_rows, gather_columns, located

cdef enum:
    UNIT_SCALE = 127
    NAN_SCALE = 255


cdef int64_t packed_row_size(int64_t k) noexcept nogil:
    return ceil_div(k, FLOAT_CHUNK) * sizeof(RowChunk)


cdef size_t state_size(const Product *_product, int rows) noexcept nogil:
    """The running sums, then one tile of a group's sums."""
    return <size_t>(rows + TILE_ROWS) * PANEL * 4


cdef inline void gather_mx_scales(const Product *product, const Array *scales, int64_t problem, int64_t line, int lines,
                                  int64_t k, int blocks, uint8_t *to, int pitch) noexcept nogil:
    """Copy a chunk's scale bytes as [block][pitch]."""
    cdef int block, i
    cdef int64_t stride = scales.stride[1]
    cdef const char *first
    memset(to, UNIT_SCALE, CHUNK_BLOCKS * pitch)
    if scales.data != NULL and product.kind != BY_BLOCK:
        for block in range(blocks):
            first = element(scales, problem, line, (k // BLOCK + block) // 2) + block % 2 * scales.stride[3]
            for i in range(lines):
                to[block * pitch + i] = first[i * stride]


cdef void pack_rows(const Product *product, const Band *band, int first, int end) noexcept nogil:
    cdef Matrix a = located(product.a, band.a)
    cdef uint8_t scales[CHUNK_BLOCKS]
    cdef int row, count
    cdef int64_t chunk, k
    for chunk in range(ceil_div(product.k, FLOAT_CHUNK)):
        k = chunk * FLOAT_CHUNK
        count = <int>min(<int64_t>FLOAT_CHUNK, product.k - k)
        for row in range(first, end):
            gather_mx_scales(product, &product.a_scales, band.problem, band.row + row, 1, k,
                             <int>ceil_div(count, BLOCK), scales, 1)
            product.kernels.pack_float_row(&product.cube, &a, band.row + row, k, count, scales,
                                           <RowChunk *>band.packed + chunk * band.rows + row)


cdef void pack_panel(const Product *product, const Band *band, const Matrix *b, int64_t column, int columns, int64_t k,
                     int count, void *panel) noexcept nogil:
    cdef uint8_t scales[CHUNK_BLOCKS * PANEL]
    cdef float weight_scales[CHUNK_BLOCKS * PANEL]
    cdef int block, blocks = <int>ceil_div(count, BLOCK)
    product.kernels.fetch_float_panel(b, column, columns, k, count, panel)
    if product.weight_table != NULL:
        for block in range(blocks):
            gather_columns(&product.scales, band.problem, k // BLOCK + block, column, columns,
                           &weight_scales[block * PANEL])
        product.kernels.rescale_weights(product.weight_table, weight_scales, product.weight_scale_type, blocks, panel)
    gather_mx_scales(product, &product.b_scales, band.problem, column, columns, k, blocks, scales, PANEL)
    product.kernels.prepare_float_panel(&product.cube, scales, blocks, panel)


cdef inline bint spare_is_nan(const Array *scales, int64_t problem, int64_t line, int64_t k) noexcept nogil:
    return (scales.data != NULL
            and <uint8_t>element(scales, problem, line, (k - 1) // (2 * BLOCK))[scales.stride[3]] == NAN_SCALE)


cdef void apply_spare_scales(const Product *product, const Band *band, int64_t column, int columns,
                             float *state) noexcept nogil:
    """The chip reads MX scales in pairs, so a NaN in the slot after an odd number of blocks reaches the sum."""
    cdef int row, i
    for row in range(band.rows):
        if spare_is_nan(&product.a_scales, band.problem, band.row + row, product.k):
            for i in range(columns):
                state[row * PANEL + i] = NAN
    for i in range(columns):
        if spare_is_nan(&product.b_scales, band.problem, column + i, product.k):
            for row in range(band.rows):
                state[row * PANEL + i] = NAN


cdef void sum_panel(const Product *product, const Band *band, int64_t column, int columns, void *panel,
                    float *state) noexcept nogil:
    """Leave the band's sums with one panel of columns in `state`, PANEL to a row."""
    cdef const Kernels *kernels = product.kernels
    cdef Matrix b = located(product.b, band.b)
    cdef Prefetch ahead
    cdef float row_scales[TILE_ROWS]
    cdef float *group_sums = state + band.rows * PANEL
    cdef const RowChunk *rows
    cdef int count, blocks, tile, row, height, tiles = <int>ceil_div(band.rows, TILE_ROWS)
    cdef int64_t chunk, k
    cdef int was_tame, tame = False
    cdef uint64_t mode = TRUNCATING_MODE if product.cube.accumulator == TRUNCATING else IEEE_MODE
    fill_rows(product, band, column, columns, state)
    for chunk in range(ceil_div(product.k, FLOAT_CHUNK)):
        k = chunk * FLOAT_CHUNK
        count = <int>min(<int64_t>FLOAT_CHUNK, product.k - k)
        blocks = <int>ceil_div(count, BLOCK)
        rows = <RowChunk *>band.packed + chunk * band.rows
        pack_panel(product, band, &b, column, columns, k, count, panel)
        plan_prefetch(&ahead, &b, column, columns, k + count, min(count, product.k - k - count), tiles)
        if product.kind == BY_BLOCK:
            for tile in range(tiles):
                row = tile * TILE_ROWS
                height = min(<int>TILE_ROWS, band.rows - row)
                prefetch_some(&ahead)
                memset(group_sums, 0, height * PANEL * 4)
                set_fp_mode(mode)
                kernels.float_tile(&product.cube, rows + row, height, panel, columns, blocks, True, group_sums)
                set_fp_mode(IEEE_MODE)
                block_scales(product, band, row, height, chunk, column, row_scales)
                kernels.fold_block(group_sums, height, row_scales, state + row * PANEL)
        else:
            set_fp_mode(mode)
            was_tame, tame = tame, True
            for tile in range(tiles):
                row = tile * TILE_ROWS
                prefetch_some(&ahead)
                tame &= kernels.float_tile(&product.cube, rows + row, min(<int>TILE_ROWS, band.rows - row), panel,
                                           columns, blocks, was_tame, state + row * PANEL)
            set_fp_mode(IEEE_MODE)
    if product.kind != BY_BLOCK and ceil_div(product.k, BLOCK) % 2:
        apply_spare_scales(product, band, column, columns, state)
