/* Two 4-bit formats, under any accumulator. Their values are small integers times a power of two, so a block's sum is
   an exact dot product of bytes. The limits on scales are those of fixed_point.h. */

enum { LARGEST_NARROW = 12, HIGHEST_UNIT = TAME_HIGHEST - 3, NARROW_WIDTH = WIDTH_OF(NARROW_FORM) };

static void prepare_narrow_row(const CodeTable *table, int blocks, RowChunk *row)
{
    int8_t integers[FLOAT_CHUNK];
    for (int at = 0; at < FLOAT_CHUNK; at += VECTOR_BYTES)
        store(integers + at, look_up_nibbles(table->integers, load(row->codes + at) & 0x0F0F0F0F));
    put_row(NARROW_FORM, integers, FLOAT_CHUNK, row->as.narrow);
    for (int block = 0; block < blocks; block++) {
        int16_t sum = 0;
        int8_t bits = 0;
        NOT_UNROLLED for (int k = 0; k < BLOCK; k++) {
            sum += integers[block * BLOCK + k];
            bits |= integers[block * BLOCK + k];
        }
        int unit = row->scales[block] + table->unit_exponent, moderate = unit >= TAME_LOWEST && unit <= HIGHEST_UNIT;
        row->sums[block] = sum;
        row->units[block] = float_of((moderate ? unit : UNIT_SCALE) << 23);
        row->wild |= row->scales[block] == NAN_SCALE || (bits && !moderate);
    }
}

static void prepare_narrow_strip(const CodeTable *table, int blocks, int strip, FloatPanel *panel)
{
    vi wild = {0};
    for (int b = 0; b < blocks; b++)
        for (int v = 0; v < TILE_VECTORS; v++) {
            NarrowBlock *block = &panel->as.narrow[strip][b];
            int vector = strip * TILE_VECTORS + v;
            const vi *quads = panel->quads + first_quad(blocks, b, vector);
            vi scales = load(panel->scales[b] + vector * LANES), bits = {0};
            for (int q = 0; q < BLOCK_QUADS; q++) {
                vi integers = look_up_nibbles(table->integers, quads[q * TILE_VECTORS]);
                bits |= integers;
                put_weights(NARROW_FORM, weight_bias(NARROW_FORM, LARGEST_NARROW), integers,
                            (vi *)block->integers + q * TILE_VECTORS + v);
            }
            vi units = scales + table->unit_exponent, moderate = (units >= TAME_LOWEST) & (units <= HIGHEST_UNIT);
            block->units[v] = (vf)(choose(moderate, units, splat(UNIT_SCALE)) << 23);
            wild |= (scales == NAN_SCALE) | ((bits != 0) & ~moderate);
        }
    panel->wild[strip] = any_bits(wild);
}

INLINE void add_narrow_block(const int height, int truncating, const RowChunk *rows, int b, const NarrowBlock *block,
                             vf *state)
{
    Sums sums;
    dot_tile(NARROW_FORM, height, rows->as.narrow + b * BLOCK * NARROW_WIDTH, sizeof *rows, (const vi *)block->integers,
             BLOCK, 0, weight_bias(NARROW_FORM, LARGEST_NARROW), rows->sums + b, sizeof *rows / sizeof(int32_t), sums);
#define STATE state[r * PANEL_VECTORS + v]
    if (truncating) {
        FOR_STATE(height, r, v) STATE = add_tame(STATE, to_float(sums[r][v]) * rows[r].units[b] * block->units[v]);
    } else {
        FOR_STATE(height, r, v) STATE = multiply_add(STATE, to_float(sums[r][v]) * rows[r].units[b], block->units[v]);
    }
#undef STATE
}

NOINLINE void narrow_tile(int truncating, const RowChunk *rows, int height, const NarrowBlock *blocks, int count,
                          float *state)
{
    for (int b = 0; b < count; b++) {
#define CALL(constant) add_narrow_block(constant, truncating, rows, b, blocks + b, (vf *)state)
        FOR_TILE_HEIGHT(height, CALL)
#undef CALL
    }
}
