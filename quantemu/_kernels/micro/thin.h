/* A few int8 rows times weights whose k is contiguous. Packing the weights would cost more than multiplying them,
   so vectors run along k, and each sum's lanes are added at the end. */

enum {
    THIN_WIDTH = WIDTH_OF(WIDE_FORM),
    THIN_CHUNK = MAX_CHUNK / THIN_WIDTH,
    THIN_CACHED = TILE_ROWS * 4096 / THIN_WIDTH /* bytes of a tile's rows that fit the first cache */
};

/* Add the products from k = `from` to `end` of up to TILE_ROWS rows and TILE_VECTORS lines of weights. */
INLINE void thin_tile(const int height, const ThinRows *rows, int row, const uint8_t *const lines[TILE_VECTORS],
                      ptrdiff_t ahead, int from, int end, int32_t *state)
{
    Sums sums;
    FOR_TILE(height, r, v) sums[r][v] = (vi){0};
    do {
        ptrdiff_t pitch = least(THIN_CHUNK, end - from) * THIN_WIDTH, stop = from + pitch / THIN_WIDTH;
        const char *packed = rows->packed + (ptrdiff_t)from * rows->count * THIN_WIDTH + row * pitch;
        ptrdiff_t k = from;
        NOT_UNROLLED do {
            vi weights[TILE_VECTORS];
            UNROLLED for (int v = 0; v < TILE_VECTORS; v++)
                __builtin_prefetch((const void *)((uintptr_t)lines[v] + (uintptr_t)(k + ahead)));
            UNROLLED for (int half = 0; half < THIN_WIDTH; half++) {
                UNROLLED for (int v = 0; v < TILE_VECTORS; v++) {
                    vi bytes = load(lines[v] + k);
                    weights[v] = WIDE_FORM == BYTES ? (vi)((vu8)bytes + (uint8_t)WEIGHT_BIAS)
                                 : half             ? odd_integers(bytes)
                                                    : even_integers(bytes);
                }
                /* In pairs, a block's even elements come first, even where a vector holds only half of a block. */
                ptrdiff_t at = WIDE_FORM == BYTES ? k - from : 2 * (k - from) - (k - from) % BLOCK + half * BLOCK;
                UNROLLED for (int r = 0; r < height; r++) {
                    vi activations = load(packed + r * pitch + at);
                    PIN(activations);
                    UNROLLED for (int v = 0; v < TILE_VECTORS; v++)
                        sums[r][v] = dot(WIDE_FORM, sums[r][v], weights[v], activations);
                }
            }
        } while ((k += VECTOR_BYTES) != stop);
        FOR_TILE(height, r, v) PIN(sums[r][v]);
    } while ((from += THIN_CHUNK) < end);
    FOR_TILE(height, r, v)
        state[r * PANEL + v] = (int32_t)((uint32_t)state[r * PANEL + v] + (uint32_t)fold_sum(sums[r][v]));
}

/* Set `state` to the sums of the rows with `columns` lines of weights, `stride` bytes apart. */
static void thin_product(const ThinRows *rows, const uint8_t *weights, ptrdiff_t stride, int columns, int32_t *state)
{
    for (int r = 0; r < rows->count; r++) {
        int32_t sum = 0;
        for (int chunk = 0; chunk * THIN_CHUNK < rows->k; chunk++)
            sum += rows->sums[chunk * rows->count + r];
        for (int column = 0; column < PANEL; column += LANES)
            store(state + r * PANEL + column, splat(-WEIGHT_BIAS * sum));
    }
    int tiles = (rows->count + TILE_ROWS - 1) / TILE_ROWS, tallest = (rows->count + tiles - 1) / tiles;
    int length = THIN_CACHED / THIN_WIDTH / tallest / THIN_CHUNK * THIN_CHUNK;
    /* Every tile meets the weights as they arrive, unless rows are too wide to be read again and again. */
    int together = WIDE_FORM == BYTES ? rows->count : tallest;
    for (int from = 0; from < rows->k; from += length)
        for (int first = 0; first < rows->count; first += together)
            for (int column = 0; column < columns; column += TILE_VECTORS) {
                const uint8_t *lines[TILE_VECTORS];
                UNROLLED for (int v = 0; v < TILE_VECTORS; v++)
                    lines[v] = weights + least(column + v, columns - 1) * stride;
                for (int row = first; row < least(first + together, rows->count); row += tallest) {
#define CALL(height)                                                                                  \
    thin_tile(height, rows, row, lines, TILE_VECTORS * stride, from, least(from + length, rows->k),   \
              state + row * PANEL + column)
                    FOR_TILE_HEIGHT(least(tallest, rows->count - row), CALL)
#undef CALL
                }
            }
}
