/* What the floating-point kernels share: reading rows and scales, and handing extreme data to the fallback kernel. */

/* Read `count` codes of a row, and KC_BLOCKS scale bytes. */
static void read_float_row(const Matrix *matrix, int64_t line, int64_t k, int count, const uint8_t *scales,
                           PackedRow *row)
{
    read_line(matrix, line, k, count, row->codes);
    memcpy(row->scales, scales, KC_BLOCKS);
    row->needs_fallback = 0;
}

static void pack_float_panel(const GemmKernel *kernel, const Cube *cube, int blocks, Prefetch *ahead, void *memory)
{
    FloatPanel *panel = memory;
    panel->ahead = ahead;
    panel->needs_fallback = !kernel->floats.pack_b || kernel->floats.pack_b(cube, blocks, panel);
}

/* Add one K block of a panel to the running sums of up to MR rows. The truncating accumulator needs TRUNCATING_MODE.
   `in_range` says that the sums need no test by sums_in_range, and the result says so for the next K block. */
static int float_tiles(const GemmKernel *kernel, const Cube *cube, const PackedRow *rows, int height, void *memory,
                       int columns, int blocks, int in_range, float *state)
{
    const FloatPanel *panel = memory;
    int needs_fallback = panel->needs_fallback;
    for (int r = 0; r < height; r++)
        needs_fallback |= rows[r].needs_fallback;
    needs_fallback |= cube->accumulator == TRUNCATING && !in_range && !sums_in_range(state, height);
    FloatTile *tile = needs_fallback ? fallback_tile : kernel->floats.tile;
    tile(cube, rows, height, memory, (columns + NR - 1) / NR, blocks, state);
    return !needs_fallback;
}

/* ACCUMULATE_BLOCK, for floating-point sums. */
static void accumulate_block(const float *sums, int rows, const float *row_scales, float *state)
{
    for (int at = 0; at < rows * PANEL; at += LANES)
        store(state + at, (vi)((vf)load(state + at) + (vf)load(sums + at) * row_scales[at / PANEL]));
}
