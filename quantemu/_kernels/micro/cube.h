/* The floating-point matrix unit: which kernel serves which accumulator and data. */

typedef enum { NARROW, FIXED_POINT, SCALED_FLOATS, CODES_ONLY } Preparation;

INLINE Preparation preparation(const Cube *cube)
{
    if (cube->bits != 24)
        return CODES_ONLY;
    if (cube->narrow)
        return NARROW;
    if (cube->accumulator == TRUNCATING)
        return FIXED_POINT;
    return cube->accumulator == FP32_SUM ? SCALED_FLOATS : CODES_ONLY;
}

/* Prepare `count` elements of a row, with CHUNK_BLOCKS scale bytes. */
static void pack_float_row(const Cube *cube, const Matrix *matrix, int64_t line, int64_t k, int count,
                           const uint8_t *scales, RowChunk *row)
{
    int blocks = (count + BLOCK - 1) / BLOCK;
    read_line(matrix, line, k, count, row->codes);
    memcpy(row->scales, scales, CHUNK_BLOCKS);
    row->wild = preparation(cube) == CODES_ONLY;
    if (preparation(cube) == NARROW)
        prepare_narrow_row(cube->a, blocks, row);
    else if (preparation(cube) == FIXED_POINT)
        prepare_fixed_row(cube->a, blocks, row);
    else if (preparation(cube) == SCALED_FLOATS)
        for (int block = 0; block < blocks; block++)
            prepare_scaled_row(cube->a, block, row);
}

/* Prepare a fetched panel. `scales` is [block][PANEL]. */
static void prepare_float_panel(const Cube *cube, const uint8_t *scales, int blocks, void *memory)
{
    FloatPanel *panel = memory;
    for (int block = 0; block < blocks; block++)
        for (int column = 0; column < PANEL; column++)
            panel->scales[block][column] = scales[block * PANEL + column];
    for (int strip = 0; strip < STRIPS; strip++)
        if (preparation(cube) == NARROW)
            prepare_narrow_strip(cube->b, blocks, strip, panel);
        else if (preparation(cube) == FIXED_POINT)
            prepare_fixed_strip(cube->b, blocks, strip, panel);
        else if (preparation(cube) == SCALED_FLOATS)
            prepare_scaled_strip(cube->b, blocks, strip, panel);
        else
            panel->wild[strip] = 1;
}

/* A band's rows are too many for the nearer caches. Only the truncating kernel reads all of each. */
INLINE void prefetch_rows(const Cube *cube, const RowChunk *rows)
{
    size_t used = preparation(cube) == NARROW        ? offsetof(RowChunk, as) + FLOAT_CHUNK * NARROW_WIDTH
                  : preparation(cube) == FIXED_POINT ? sizeof *rows
                                                     : offsetof(RowChunk, codes);
    for (size_t at = 0; at < used; at += CACHE_LINE)
        UNROLLED for (int r = 0; r < TILE_ROWS; r++)
            __builtin_prefetch((const void *)((uintptr_t)rows + r * sizeof *rows + at));
}

/* Add one chunk's blocks to the running sums of up to TILE_ROWS rows. The truncating accumulator needs TRUNCATING_MODE.
   `tame` says that the sums are known to be so, as the result does for the next chunk. */
static int float_tile(const Cube *cube, const RowChunk *rows, int height, const void *memory, int columns, int blocks,
                      int tame, float *state)
{
    const FloatPanel *panel = memory;
    int wild_rows = 0, truncating = cube->accumulator == TRUNCATING, stays_tame = 1;
    prefetch_rows(cube, rows + height);
    for (int r = 0; r < height; r++)
        wild_rows |= rows[r].wild;
    for (int strip = 0; strip * STRIP < columns; strip++) {
        float *sums = state + strip * STRIP;
        if (wild_rows || panel->wild[strip] || (truncating && !tame && !is_tame(sums, height))) {
            careful_tile(cube, rows, height, panel, strip, blocks, state);
            stays_tame = 0;
        } else if (preparation(cube) == NARROW) {
            narrow_tile(truncating, rows, height, panel->as.narrow[strip], blocks, sums);
        } else if (preparation(cube) == FIXED_POINT) {
            fixed_tile(cube, rows, height, panel->as.fixed[strip], blocks, sums);
        } else {
            scaled_tile(rows, height, panel->as.scaled[strip], blocks, sums);
        }
    }
    return stays_tame;
}

/* FOLD_BLOCK, for floating-point sums. */
static void fold_block(const float *sums, int rows, const float *row_scales, float *state)
{
    for (int at = 0; at < rows * PANEL; at += LANES)
        store(state + at, (vi)((vf)load(state + at) + (vf)load(sums + at) * row_scales[at / PANEL]));
}
