/* The `fp32` accumulator. Moderate scales are multiplied into the elements, which is exact and changes no rounding. */

enum { SCALABLE_LOWEST = UNIT_SCALE - 52, SCALABLE_HIGHEST = UNIT_SCALE + 44 };

INLINE void pack_scaled_row_block(const CodeTable *table, int block, PackedRow *row)
{
    int scale = row->scales[block], bits = 0;
    float multiplier = float_of(scale << 23);
    for (int k = block * BLOCK; k < (block + 1) * BLOCK; k++) {
        bits |= bits_of(table->values[row->codes[k]]);
        row->as.scaled[k] = table->values[row->codes[k]] * multiplier;
    }
    row->needs_fallback |=
        scale == NAN_SCALE || ((bits & MAGNITUDE) && (scale < SCALABLE_LOWEST || scale > SCALABLE_HIGHEST));
}

static void pack_scaled_row(const Cube *cube, int blocks, PackedRow *row)
{
    for (int block = 0; block < blocks; block++)
        pack_scaled_row_block(cube->a, block, row);
}

static int pack_scaled_panel(const Cube *cube, int blocks, void *memory)
{
    const CodeTable *table = cube->b;
    FloatPanel *panel = memory;
    vi needs_fallback = {0};
    FOR_VECTORS(block, vector) {
        prefetch_some(panel->ahead);
        int micro_panel = vector / TILE_VECTORS, v = vector % TILE_VECTORS;
        vi scales = column_scales(panel, block, vector), bits = {0};
        vu16 pairs[BLOCK_PAIRS];
        decode_values(table, quads_of(panel, blocks, block, vector), pairs);
        UNROLLED for (int k = 0; k < BLOCK; k++)
            panel->as.scaled[micro_panel][block * BLOCK + k][v] = value_at(pairs, k) * (vf)(scales << 23);
        for (int step = 0; step < BLOCK_PAIRS; step++)
            bits |= (vi)(pairs[step] & 0x7FFF);
        needs_fallback |=
            (scales == NAN_SCALE) | ((bits != 0) & ((scales < SCALABLE_LOWEST) | (scales > SCALABLE_HIGHEST)));
    }
    return any_bits(needs_fallback);
}

INLINE void add_scaled_blocks(const int height, const PackedRow *rows, const vf (*weights)[TILE_VECTORS], int blocks,
                              vf *state)
{
    for (int from = 0; from < blocks * BLOCK; from += BLOCK) {
        vf sums[MR][TILE_VECTORS];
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

static void scaled_tile(const Cube *cube, const PackedRow *rows, int height, void *memory, int micro_panels,
                        int blocks, float *state)
{
    const FloatPanel *panel = memory;
    prefetch_rows(rows + height, offsetof(PackedRow, codes));
    for (int micro_panel = 0; micro_panel < micro_panels; micro_panel++, state += NR) {
#define CALL(constant) add_scaled_blocks(constant, rows, panel->as.scaled[micro_panel], blocks, (vf *)state)
        FOR_TILE_HEIGHT(height, CALL)
#undef CALL
    }
}

static int suits_scaled(const GemmShape *shape)
{
    return shape->operands == FP8_OPERANDS && shape->cube->accumulator == FP32_SUM;
}

FLOAT_KERNEL(fp8_fp32, MR, .applies = suits_scaled, .floats = {pack_scaled_row, pack_scaled_panel, scaled_tile});
