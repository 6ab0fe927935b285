/* Very few int8 rows times weights whose n is contiguous, in ND or NZ. Weights become quads in registers and are
   multiplied there. Several panels advance through k together, so that memory is read in long runs. */

enum {
    STREAM_ROWS = TILE_VECTORS, /* the most rows whose four sums leave registers to shuffle in */
    ND_DEPTH = 8                /* more lines of an ND matrix than this may not fit one set of the first cache */
};

/* How much of k a tile takes at a time. */
INLINE int stream_depth(int is_nz) { return is_nz ? BLOCK : ND_DEPTH; }

#define FOR_ROWS(r) UNROLLED for (int r = 0; r < height; r++)
#define FOR_FOUR(v) UNROLLED for (int v = 0; v < 4; v++)

INLINE void add_quads(const int height, const char *words, ptrdiff_t pitch, vi quads, vi sums[STREAM_ROWS])
{
    if (WIDE_FORM == BYTES) {
        vi weights = biased_weights(quads, WEIGHT_BIAS);
        FOR_ROWS(r) sums[r] = dot_by_word(BYTES, sums[r], weights, words + r * pitch);
    } else {
        vi even = even_integers(quads), odd = odd_integers(quads);
        FOR_ROWS(r) sums[r] = dot_by_word(PAIRS, sums[r], even, words + r * pitch);
        FOR_ROWS(r) sums[r] = dot_by_word(PAIRS, sums[r], odd, words + r * pitch + 4 * BLOCK_QUADS);
    }
}

/* Add the products of rows `pitch` bytes apart with one panel. `stride` and `gap` are interleave_quads's. */
INLINE void stream_tile(const int height, const int depth, const char *packed, ptrdiff_t pitch, const uint8_t *weights,
                        ptrdiff_t stride, ptrdiff_t gap, int32_t *state)
{
    NOT_UNROLLED for (int first = 0; first < PANEL; first += VECTOR_BYTES, state += VECTOR_BYTES) {
        vi sums[4][STREAM_ROWS], four[4];
        FOR_ROWS(r) FOR_FOUR(v) sums[v][r] = load(state + r * PANEL + v * LANES);
        NOT_UNROLLED for (int k = 0; k < depth; k += 4) {
            interleave_quads(weights + k * stride + first / BLOCK * gap + first % BLOCK, stride, gap, four);
            FOR_FOUR(v) add_quads(height, packed + k, pitch, four[v], sums[v]);
        }
        FOR_ROWS(r) FOR_FOUR(v) store(state + r * PANEL + v * LANES, sums[v][r]);
    }
}

#undef FOR_ROWS
#undef FOR_FOUR

INLINE void stream_panels(const int height, const int is_nz, const ThinRows *rows, const Matrix *matrix, int64_t column,
                          int panels, int32_t *state)
{
    const uint8_t *weights = matrix->data + position(matrix, 0, column);
    const ptrdiff_t stride = is_nz ? BLOCK : matrix->outer_stride, gap = is_nz ? matrix->block_stride : BLOCK;
    for (int k = 0; k < rows->k; k += stream_depth(is_nz)) {
        int chunk = k - k % THIN_CHUNK, block = k - k % BLOCK, pitch = least(THIN_CHUNK, rows->k - chunk) * THIN_WIDTH;
        /* In either form, a block's words for successive quads are four bytes apart. */
        const char *packed = rows->packed + (chunk * height + block - chunk) * THIN_WIDTH + k % BLOCK;
        NOT_UNROLLED for (int panel = 0; panel < panels; panel++)
            stream_tile(height, stream_depth(is_nz), packed, pitch, weights + k * stride + panel * PANEL / BLOCK * gap,
                        stride, gap, state + panel * height * PANEL);
    }
}

/* Set `state` to the sums of rows from pack_integer_row with whole panels: one panel's, then the next one's. */
static void stream_product(const ThinRows *rows, const Matrix *matrix, int64_t column, int panels, int32_t *state)
{
    for (int panel = 0; panel < panels; panel++)
        start_sums(rows, state + panel * rows->count * PANEL);
#define CALL(height)                                                   \
    if (height <= STREAM_ROWS && matrix->block)                        \
        stream_panels(height, 1, rows, matrix, column, panels, state); \
    else if (height <= STREAM_ROWS)                                    \
        stream_panels(height, 0, rows, matrix, column, panels, state)
    FOR_TILE_HEIGHT(rows->count, CALL)
#undef CALL
}
