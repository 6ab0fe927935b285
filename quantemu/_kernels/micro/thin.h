/* A few int8 rows times weights whose k is contiguous. Packing the weights would cost more than multiplying them,
   so vectors run along k, and each sum's lanes are added at the end. */

enum {
    THIN_WIDTH = WIDTH_OF(WIDE_FORM),
    THIN_CHUNK = MAX_CHUNK / THIN_WIDTH,
    THIN_STEP = VECTOR_BYTES / THIN_WIDTH,
    THIN_CACHED = TILE_ROWS * 4096 / THIN_WIDTH, /* bytes of a tile's rows that fit the first cache */
    MOST_LINES = 4
};

#ifdef BYTE_DOT
typedef int8_t ThinElement;
INLINE vi load_weights(const uint8_t *from) { return biased_weights(load(from), WEIGHT_BIAS); }
#else
typedef int16_t ThinElement;
INLINE vi load_weights(const uint8_t *from) { return (vi)load8_signed(from); }
#endif

/* Pack one chunk of a row in the order of k, and write its sum. */
static void pack_thin_row(const Matrix *matrix, int64_t row, int64_t k, int count, char *packed, RowSums *sums)
{
    int8_t values[MAX_CHUNK];
    read_line(matrix, row, k, count, (uint8_t *)values);
    for (int i = 0; i < count; i++)
        ((ThinElement *)packed)[i] = values[i];
    sums->sum = row_sum(values, count);
}

/* How many lines of weights a tile reads at once. More streams hide memory's delay, where registers allow. */
INLINE int thin_lines(int height) { return height <= 2 ? MOST_LINES : TILE_VECTORS; }

#define FOR_LINES(v) UNROLLED for (int v = 0; v < thin_lines(height); v++)
#define FOR_SUMS(r, v) UNROLLED for (int r = 0; r < height; r++) FOR_LINES(v)

/* Add the products from k = `from` to `end` of up to TILE_ROWS rows and their thin_lines of weights. */
INLINE void thin_tile(const int height, const ThinRows *rows, int row, const uint8_t *const *lines, ptrdiff_t ahead,
                      int from, int end, int32_t *state)
{
    vi sums[TILE_ROWS][MOST_LINES];
    FOR_SUMS(r, v) sums[r][v] = (vi){0};
    do {
        ptrdiff_t pitch = least(THIN_CHUNK, end - from), k = from, stop = from + pitch;
        const ThinElement *packed = (const ThinElement *)rows->packed + (ptrdiff_t)from * rows->count + row * pitch;
        NOT_UNROLLED do {
            FOR_LINES(v) __builtin_prefetch((const void *)((uintptr_t)lines[v] + (uintptr_t)(k + ahead)));
            UNROLLED for (int at = 0; at < CACHE_LINE; at += THIN_STEP) {
                vi weights[MOST_LINES];
                FOR_LINES(v) weights[v] = load_weights(lines[v] + k + at);
                UNROLLED for (int r = 0; r < height; r++) {
                    vi activations = load(packed + r * pitch + at);
                    PIN(activations);
                    FOR_LINES(v) sums[r][v] = dot(WIDE_FORM, sums[r][v], weights[v], activations);
                }
            }
            packed += CACHE_LINE;
        } while ((k += CACHE_LINE) != stop);
        FOR_SUMS(r, v) PIN(sums[r][v]);
    } while ((from += THIN_CHUNK) < end);
    FOR_SUMS(r, v) state[r * PANEL + v] = (int32_t)((uint32_t)state[r * PANEL + v] + (uint32_t)fold_sum(sums[r][v]));
}

#undef FOR_LINES
#undef FOR_SUMS

/* Start a panel's sums at what undoes WEIGHT_BIAS. */
static void start_sums(const ThinRows *rows, int32_t *state)
{
    for (int r = 0; r < rows->count; r++) {
        int32_t sum = 0;
        for (int chunk = 0; chunk * THIN_CHUNK < rows->k; chunk++)
            sum += rows->sums[chunk * rows->count + r].sum;
        for (int column = 0; column < PANEL; column += LANES)
            store(state + r * PANEL + column, splat(-WEIGHT_BIAS * sum));
    }
}

/* Set `state` to the sums of the rows with `columns` lines of weights, `stride` bytes apart. */
static void thin_product(const ThinRows *rows, const uint8_t *weights, ptrdiff_t stride, int columns, int32_t *state)
{
    start_sums(rows, state);
    int tiles = (rows->count + TILE_ROWS - 1) / TILE_ROWS, tallest = (rows->count + tiles - 1) / tiles;
    int length = THIN_CACHED / THIN_WIDTH / tallest / THIN_CHUNK * THIN_CHUNK;
    /* Every tile meets the weights as they arrive, unless rows are too wide to be read again and again. */
    int together = WIDE_FORM == BYTES ? rows->count : tallest;
    for (int from = 0; from < rows->k; from += length)
        for (int first = 0; first < rows->count; first += together)
            for (int column = 0; column < columns; column += MOST_LINES) {
                const uint8_t *lines[MOST_LINES];
                UNROLLED for (int v = 0; v < MOST_LINES; v++)
                    lines[v] = weights + least(column + v, columns - 1) * stride;
                for (int row = first; row < least(first + together, rows->count); row += tallest) {
#define CALL(height)                                                               \
    NOT_UNROLLED for (int v = 0; v < MOST_LINES; v += thin_lines(height))          \
        thin_tile(height, rows, row, lines + v, thin_lines(height) * stride, from, \
                  least(from + length, rows->k), state + row * PANEL + column + v)
                    FOR_TILE_HEIGHT(least(tallest, rows->count - row), CALL)
#undef CALL
                }
            }
}
