/* Very few int8 rows times weights whose n is contiguous, in ND or NZ. Weights become quads in registers and are
   multiplied there. Several panels advance through k together, so that memory is read in long runs. */

enum {
    N_MAJOR_ROWS = TILE_VECTORS, /* the most rows whose four sums leave registers to shuffle in */
    ND_DEPTH = 8                /* more lines of an ND matrix than this may not fit one set of the first cache */
};

/* How much of k a tile takes at a time. */
INLINE int n_major_depth(int is_nz) { return is_nz ? BLOCK : ND_DEPTH; }

#define FOR_ROWS(r) UNROLLED for (int r = 0; r < height; r++)
#define FOR_FOUR(v) UNROLLED for (int v = 0; v < 4; v++)

INLINE void add_quads(const int height, const char *words, ptrdiff_t pitch, vi quads, vi sums[N_MAJOR_ROWS])
{
    if (INT8_FORM == BYTES) {
        vi weights = biased_weights(quads, WEIGHT_BIAS);
        FOR_ROWS(r) sums[r] = dot_by_word(BYTES, sums[r], weights, words + r * pitch);
    } else {
        vi even = even_integers(quads), odd = odd_integers(quads);
        FOR_ROWS(r) sums[r] = dot_by_word(PAIRS, sums[r], even, words + r * pitch);
        FOR_ROWS(r) sums[r] = dot_by_word(PAIRS, sums[r], odd, words + r * pitch + 4 * BLOCK_QUADS);
    }
}

/* Add the products of rows `pitch` bytes apart with one panel. `stride` and `gap` are interleave_quads's. */
INLINE void n_major_tile(const int height, const int depth, const char *packed, ptrdiff_t pitch, const uint8_t *weights,
                        ptrdiff_t stride, ptrdiff_t gap, int32_t *state)
{
    NOT_UNROLLED for (int first = 0; first < PANEL; first += VECTOR_BYTES, state += VECTOR_BYTES) {
        vi sums[4][N_MAJOR_ROWS], four[4];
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

INLINE void n_major_panels(const int height, const int is_nz, const GemvRows *rows, const Matrix *matrix,
                           int64_t column, int panels, int32_t *state)
{
    const uint8_t *weights = matrix->data + position(matrix, 0, column);
    const ptrdiff_t stride = is_nz ? BLOCK : matrix->outer_stride, gap = is_nz ? matrix->block_stride : BLOCK;
    for (int k = 0; k < rows->k; k += n_major_depth(is_nz)) {
        int from = k - k % GEMV_KC, block = k - k % BLOCK, pitch = least(GEMV_KC, rows->k - from) * GEMV_WIDTH;
        /* In either form, a block's words for successive quads are four bytes apart. */
        const char *packed = rows->packed + (from * height + block - from) * GEMV_WIDTH + k % BLOCK;
        NOT_UNROLLED for (int panel = 0; panel < panels; panel++)
            n_major_tile(height, n_major_depth(is_nz), packed, pitch,
                         weights + k * stride + panel * PANEL / BLOCK * gap, stride, gap, state + panel * height * PANEL);
    }
}

static void gemv_n_major(const GemvRows *rows, const Matrix *matrix, int64_t column, int columns, int32_t *state)
{
    int panels = columns / PANEL;
    for (int panel = 0; panel < panels; panel++)
        start_sums(rows, state + panel * rows->count * PANEL);
#define CALL(height)                                                    \
    if (height <= N_MAJOR_ROWS && matrix->block)                        \
        n_major_panels(height, 1, rows, matrix, column, panels, state); \
    else if (height <= N_MAJOR_ROWS)                                    \
        n_major_panels(height, 0, rows, matrix, column, panels, state)
    FOR_TILE_HEIGHT(rows->count, CALL)
#undef CALL
}

static int suits_n_major(const GemmShape *shape)
{
    const Matrix *b = shape->b;
    return suits_gemv(shape) && !b->k_is_inner && (!b->block || (b->block == BLOCK && b->outer_stride == BLOCK)) &&
           shape->rows <= N_MAJOR_ROWS && shape->k % BLOCK == 0;
}

static const GemmKernel int8_gemv_n_major = {
    .name = "int8_gemv_n_major", .applies = suits_n_major, .mr = N_MAJOR_ROWS, .nr = PANEL, .kc = GEMV_KC,
    .span_rows = N_MAJOR_ROWS, .panel_size = sizeof(IntegerPanel),
    .integer = {GEMV_WIDTH, int8_pack_a, int8_pack_b, int8_tile, gemv_n_major}};
