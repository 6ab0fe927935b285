/* A few int8 rows times weights whose k is contiguous. Packing the weights would cost more than multiplying them,
   so vectors run along k, and each sum's lanes are added at the end. */

enum {
    GEMV_WIDTH = WIDTH_OF(INT8_FORM),
    GEMV_KC = MAX_KC / GEMV_WIDTH,
    GEMV_STEP = VECTOR_BYTES / GEMV_WIDTH,
    GEMV_CACHED = MR * 4096 / GEMV_WIDTH, /* bytes of a tile's rows that fit the first cache */
    MOST_LINES = 4,
    K_MAJOR_ROWS = 24 /* above this, packing the weights pays */
};

#ifdef BYTE_DOT
typedef int8_t GemvElement;
INLINE vi load_weights(const uint8_t *from) { return biased_weights(load(from), WEIGHT_BIAS); }
#else
typedef int16_t GemvElement;
INLINE vi load_weights(const uint8_t *from) { return (vi)load8_signed(from); }
#endif

/* Pack a row in the order of k. It is one group, and not split. */
static void pack_gemv_row(const Matrix *matrix, int64_t row, int64_t k, int count, int group, int split, char *packed,
                          RowSums *sums, ptrdiff_t sums_stride)
{
    int8_t values[MAX_KC];
    read_line(matrix, row, k, count, (uint8_t *)values);
    for (int i = 0; i < count; i++)
        ((GemvElement *)packed)[i] = values[i];
    sums->sum = row_sum(values, count);
}

/* How many lines of weights a tile reads at once. More streams hide memory's delay, where registers allow. */
INLINE int gemv_lines(int height) { return height <= 2 ? MOST_LINES : TILE_VECTORS; }

#define FOR_LINES(v) UNROLLED for (int v = 0; v < gemv_lines(height); v++)
#define FOR_SUMS(r, v) UNROLLED for (int r = 0; r < height; r++) FOR_LINES(v)

/* Add the products from k = `from` to `end` of up to MR rows and their gemv_lines of weights. */
INLINE void k_major_tile(const int height, const GemvRows *rows, int row, const uint8_t *const *lines, ptrdiff_t ahead,
                      int from, int end, int32_t *state)
{
    vi sums[MR][MOST_LINES];
    FOR_SUMS(r, v) sums[r][v] = (vi){0};
    do {
        ptrdiff_t pitch = least(GEMV_KC, end - from), k = from, stop = from + pitch;
        const GemvElement *packed = (const GemvElement *)rows->packed + (ptrdiff_t)from * rows->count + row * pitch;
        NOT_UNROLLED do {
            FOR_LINES(v) __builtin_prefetch((const void *)((uintptr_t)lines[v] + (uintptr_t)(k + ahead)));
            UNROLLED for (int at = 0; at < CACHE_LINE; at += GEMV_STEP) {
                vi weights[MOST_LINES];
                FOR_LINES(v) weights[v] = load_weights(lines[v] + k + at);
                UNROLLED for (int r = 0; r < height; r++) {
                    vi activations = load(packed + r * pitch + at);
                    PIN(activations);
                    FOR_LINES(v) sums[r][v] = dot(INT8_FORM, sums[r][v], weights[v], activations);
                }
            }
            packed += CACHE_LINE;
        } while ((k += CACHE_LINE) != stop);
        FOR_SUMS(r, v) PIN(sums[r][v]);
    } while ((from += GEMV_KC) < end);
    FOR_SUMS(r, v) state[r * PANEL + v] = (int32_t)((uint32_t)state[r * PANEL + v] + (uint32_t)reduce_add(sums[r][v]));
}

#undef FOR_LINES
#undef FOR_SUMS

/* Start a panel's sums at what undoes WEIGHT_BIAS. */
static void start_sums(const GemvRows *rows, int32_t *state)
{
    for (int r = 0; r < rows->count; r++) {
        int32_t sum = 0;
        for (int k_block = 0; k_block * GEMV_KC < rows->k; k_block++)
            sum += rows->sums[k_block * rows->count + r].sum;
        for (int column = 0; column < PANEL; column += LANES)
            store(state + r * PANEL + column, splat(-WEIGHT_BIAS * sum));
    }
}

/* It takes one panel at a time. */
static void gemv_k_major(const GemvRows *rows, const Matrix *matrix, int64_t first_column, int columns, int32_t *state)
{
    const ptrdiff_t stride = matrix->outer_stride;
    const uint8_t *weights = matrix->data + matrix->start + first_column * stride;
    start_sums(rows, state);
    int tiles = (rows->count + MR - 1) / MR, tallest = (rows->count + tiles - 1) / tiles;
    int length = GEMV_CACHED / GEMV_WIDTH / tallest / GEMV_KC * GEMV_KC;
    /* Every tile meets the weights as they arrive, unless rows are too wide to be read again and again. */
    int together = INT8_FORM == BYTES ? rows->count : tallest;
    for (int from = 0; from < rows->k; from += length)
        for (int first = 0; first < rows->count; first += together)
            for (int column = 0; column < columns; column += MOST_LINES) {
                const uint8_t *lines[MOST_LINES];
                UNROLLED for (int v = 0; v < MOST_LINES; v++)
                    lines[v] = weights + least(column + v, columns - 1) * stride;
                for (int row = first; row < least(first + together, rows->count); row += tallest) {
#define CALL(height)                                                               \
    NOT_UNROLLED for (int v = 0; v < MOST_LINES; v += gemv_lines(height))          \
        k_major_tile(height, rows, row, lines + v, gemv_lines(height) * stride, from, \
                  least(from + length, rows->k), state + row * PANEL + column + v)
                    FOR_TILE_HEIGHT(least(tallest, rows->count - row), CALL)
#undef CALL
                }
            }
}

/* Whether the sum is a plain one in int32, with weights whose bytes are contiguous along one axis. */
static int suits_gemv(const GemmShape *shape)
{
    return is_integer(shape) && !shape->in_groups && shape->k <= SAFE_K && !shape->b->is_nibble &&
           shape->b->inner_stride == 1;
}

static int suits_k_major(const GemmShape *shape)
{
    return suits_gemv(shape) && shape->b->k_is_inner && !shape->b->block && shape->rows <= K_MAJOR_ROWS &&
           shape->k % CACHE_LINE == 0;
}

static const GemmKernel int8_gemv_k_major = {
    .name = "int8_gemv_k_major", .applies = suits_k_major, .mr = MR, .nr = 1, .kc = GEMV_KC,
    .integer = {.width = GEMV_WIDTH, .pack_a = pack_gemv_row, .gemv = gemv_k_major}};
