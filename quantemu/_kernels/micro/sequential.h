/* The `fp32` accumulator. Moderate scales are multiplied into the elements, which is exact and changes no rounding. */

enum { FOLDABLE_LOWEST = UNIT_SCALE - 52, FOLDABLE_HIGHEST = UNIT_SCALE + 44 };

static void prepare_scaled_row(const CodeTable *table, int block, RowChunk *row)
{
    int scale = row->scales[block], bits = 0;
    float multiplier = float_of(scale << 23);
    for (int k = block * BLOCK; k < (block + 1) * BLOCK; k++) {
        bits |= bits_of(table->values[row->codes[k]]);
        row->as.scaled[k] = table->values[row->codes[k]] * multiplier;
    }
    row->wild |= scale == NAN_SCALE || ((bits & MAGNITUDE) && (scale < FOLDABLE_LOWEST || scale > FOLDABLE_HIGHEST));
}

static void prepare_scaled_strip(const CodeTable *table, int blocks, int strip, FloatPanel *panel)
{
    vi wild = {0};
    for (int block = 0; block < blocks; block++)
        for (int v = 0; v < TILE_VECTORS; v++) {
            int vector = strip * TILE_VECTORS + v;
            vi scales = load(panel->scales[block] + vector * LANES), bits = {0};
            vu16 pairs[BLOCK_PAIRS];
            decode_values(table, panel->quads + first_quad(blocks, block, vector), pairs);
            UNROLLED for (int k = 0; k < BLOCK; k++)
                panel->as.scaled[strip][block * BLOCK + k][v] = value_at(pairs, k) * (vf)(scales << 23);
            for (int step = 0; step < BLOCK_PAIRS; step++)
                bits |= (vi)(pairs[step] & 0x7FFF);
            wild |= (scales == NAN_SCALE) | ((bits != 0) & ((scales < FOLDABLE_LOWEST) | (scales > FOLDABLE_HIGHEST)));
        }
    panel->wild[strip] = any_bits(wild);
}

INLINE void add_scaled_blocks(const int height, const RowChunk *rows, const vf (*weights)[TILE_VECTORS], int blocks,
                              vf *state)
{
    for (int from = 0; from < blocks * BLOCK; from += BLOCK) {
        vf sums[TILE_ROWS][TILE_VECTORS];
        FOR_TILE(height, r, v) sums[r][v] = (vf){0};
        const float *element = rows->as.scaled + from;
        _Pragma("GCC unroll 4") for (int k = 0; k < BLOCK; k++, element++, weights++) {
            FOR_TILE(height, r, v) {
                vf activation = splat_float(*(const float *)((const char *)element + r * sizeof *rows));
                sums[r][v] = multiply_add(sums[r][v], activation, weights[0][v]);
            }
        }
        FOR_TILE(height, r, v) state[r * PANEL_VECTORS + v] += sums[r][v];
    }
}

NOINLINE void scaled_tile(const RowChunk *rows, int height, const vf (*weights)[TILE_VECTORS], int blocks, float *state)
{
#define CALL(constant) add_scaled_blocks(constant, rows, weights, blocks, (vf *)state)
    FOR_TILE_HEIGHT(height, CALL)
#undef CALL
}
