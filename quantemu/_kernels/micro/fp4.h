/* Two 4-bit formats, under any accumulator. Their values are small integers times a power of two, so a block's sum is
   an exact dot product of bytes. The limits on scales are those of fp8_truncating.h. */

enum { LARGEST_FP4 = 12, HIGHEST_UNIT = RANGE_HIGHEST - 3, FP4_WIDTH = WIDTH_OF(INT4_FORM) };

static void pack_fp4_row(const Cube *cube, int blocks, PackedRow *row)
{
    const CodeTable *table = cube->a;
    int8_t integers[FLOAT_KC];
    for (int at = 0; at < FLOAT_KC; at += VECTOR_BYTES)
        store(integers + at, look_up_nibbles(table->integers, load(row->codes + at) & 0x0F0F0F0F));
    put_row(INT4_FORM, integers, FLOAT_KC, row->as.fp4);
    for (int block = 0; block < blocks; block++) {
        int16_t sum = 0;
        int8_t bits = 0;
        NOT_UNROLLED for (int k = 0; k < BLOCK; k++) {
            sum += integers[block * BLOCK + k];
            bits |= integers[block * BLOCK + k];
        }
        int unit = row->scales[block] + table->unit_exponent, in_range = unit >= RANGE_LOWEST && unit <= HIGHEST_UNIT;
        row->sums[block] = sum;
        row->units[block] = float_of((in_range ? unit : UNIT_SCALE) << 23);
        row->needs_fallback |= row->scales[block] == NAN_SCALE || (bits && !in_range);
    }
}

static int pack_fp4_panel(const Cube *cube, int blocks, void *memory)
{
    const CodeTable *table = cube->b;
    FloatPanel *panel = memory;
    vi needs_fallback = {0};
    FOR_VECTORS(b, vector) {
        prefetch_some(panel->ahead);
        Fp4Block *block = &panel->as.fp4[vector / TILE_VECTORS][b];
        int v = vector % TILE_VECTORS;
        const vi *quads = quads_of(panel, blocks, b, vector);
        vi scales = column_scales(panel, b, vector), bits = {0};
        for (int q = 0; q < BLOCK_QUADS; q++) {
            vi integers = look_up_nibbles(table->integers, quads[q * TILE_VECTORS]);
            bits |= integers;
            put_weights(INT4_FORM, weight_bias(INT4_FORM, LARGEST_FP4), integers,
                        (vi *)block->integers + q * TILE_VECTORS + v);
        }
        vi units = scales + table->unit_exponent, in_range = (units >= RANGE_LOWEST) & (units <= HIGHEST_UNIT);
        block->units[v] = (vf)(choose(in_range, units, splat(UNIT_SCALE)) << 23);
        needs_fallback |= (scales == NAN_SCALE) | ((bits != 0) & ~in_range);
    }
    return any_bits(needs_fallback);
}

INLINE void add_fp4_block(const int height, const Cube *cube, const PackedRow *rows, int b, const Fp4Block *block,
                          vf *state)
{
    Sums sums;
    dot_tile(INT4_FORM, height, rows->as.fp4 + b * BLOCK * FP4_WIDTH, sizeof *rows, (const vi *)block->integers,
             BLOCK, 0, weight_bias(INT4_FORM, LARGEST_FP4), rows->sums + b, sizeof *rows / sizeof(int32_t), sums);
#define STATE state[r * PANEL_VECTORS + v]
    if (cube->accumulator == TRUNCATING) {
        FOR_STATE(height, r, v)
            STATE = add_in_range(24, STATE, to_float(sums[r][v]) * rows[r].units[b] * block->units[v]);
    } else {
        FOR_STATE(height, r, v) STATE = multiply_add(STATE, to_float(sums[r][v]) * rows[r].units[b], block->units[v]);
    }
#undef STATE
}

static void fp4_tile(const Cube *cube, const PackedRow *rows, int height, void *memory, int micro_panels, int blocks,
                     float *state)
{
    const FloatPanel *panel = memory;
    prefetch_rows(rows + height, offsetof(PackedRow, as) + FLOAT_KC * FP4_WIDTH);
    for (int micro_panel = 0; micro_panel < micro_panels; micro_panel++, state += NR)
        for (int b = 0; b < blocks; b++) {
#define CALL(constant) add_fp4_block(constant, cube, rows, b, &panel->as.fp4[micro_panel][b], (vf *)state)
            FOR_TILE_HEIGHT(height, CALL)
#undef CALL
        }
}

static int suits_fp4(const GemmShape *shape) { return shape->operands == FP4_OPERANDS && shape->cube->bits == 24; }

FLOAT_KERNEL(fp4, MR, .applies = suits_fp4, .floats = {pack_fp4_row, pack_fp4_panel, fp4_tile});
