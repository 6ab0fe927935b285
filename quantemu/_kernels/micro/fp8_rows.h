/* Packing a row for the two truncating FP8 kernels. Each block gets:

   integers  its elements as int16, whose last bit is `depths` below the top; 0 for one that needs more bits
   units     the value of that last bit, with the block's scale
   room      how deep a weight may be, for its product with each element to lose no bit; -1 for one left out
   gaps      how far each element's logarithm is below the highest that has the block's top
   lifts     the power of two that moves the top to LIFT */

enum {
    ROW_DEPTH = 14,                                     /* the most that int16 holds */
    ROW_WEIGHT = INT32_MAX / (15 << (COLUMN_DEPTH - 3)) /* magnitudes that sum to this cannot overflow a dot product */
};

enum { HALF_BLOCK_VECTORS = BLOCK_PAIRS / LANES, BLOCK_VECTORS = BLOCK / LANES };

/* Store a block's bytes, given in the order of pairs, in the order of k. */
INLINE void store_in_order(void *to, const vi bytes[BLOCK_VECTORS])
{
    UNROLLED for (int i = 0; i < HALF_BLOCK_VECTORS; i++) {
        vi halves = narrow_to_halves((bytes[i] & 0xFF) | (bytes[HALF_BLOCK_VECTORS + i] & 0xFF) << 8, (vi){0});
        memcpy((char *)to + 2 * i * LANES, &halves, 2 * LANES);
    }
}

/* `tagged` holds the block's elements in the order of pairs. If `lifted`, bfloat16 takes the place of `integers`. */
INLINE void pack_row_block(int lifted, int bits, const vi tagged[BLOCK_VECTORS], int block, PackedRow *row)
{
    vi fixed[BLOCK_VECTORS], room[BLOCK_VECTORS], gaps[BLOCK_VECTORS], largest = {0}, deepest = {0}, weights = {0};
    UNROLLED for (int i = 0; i < BLOCK_VECTORS; i++)
        largest = maximum(largest, tagged[i] & 0x7FFF);
    int peak = reduce_max(largest), top = peak >> 7, scale = row->scales[block];
    int safe_depth = bits - 2 + !(peak & 0x70); /* a power of two carries nothing into a product's exponent */
    if (top == 0xFF || scale == NAN_SCALE) {
        row->needs_fallback = 1;
        return;
    }
    if (top == 0) /* all zero, so any top and scale will do */
        top = scale = row->scales[block] = UNIT_SCALE;

    UNROLLED for (int i = 0; i < BLOCK_VECTORS; i++) {
        vf value = (vf)((vu)(tagged[i] & VALUE_BITS) << 16);
        fixed[i] = to_integer(value * float_of((254 + ROW_DEPTH - top) << 23));
        weights += maximum(fixed[i], -fixed[i]);
    }
    int weight = reduce_add(weights), coarser = 0, scaled_top = top + scale - UNIT_SCALE;
    UNROLLED for (int i = 0; i < 4; i++)
        coarser += weight > ROW_WEIGHT << i;

    UNROLLED for (int i = 0; i < BLOCK_VECTORS; i++) {
        vi exponent = tagged[i] >> 7 & 0xFF, fraction = tagged[i] >> 4 & 7;
        vi depth = (top - exponent + (tagged[i] & FRACTION_TAG)) & (exponent != 0);
        deepest = maximum(deepest, depth);
        vi too_deep = depth > ROW_DEPTH - coarser;
        room[i] = choose(exponent != 0, (safe_depth - depth) | too_deep, splat(INT8_MAX));
        /* With this nudge, two fractions sum to 8 or more exactly when the significands multiply to 2 or more. */
        fraction -= (fraction >= 2) & (fraction <= 5);
        gaps[i] = minimum(8 * (top - exponent) + 7 - fraction, splat(UINT8_MAX));
        if (lifted)
            fixed[i] = ((tagged[i] & VALUE_BITS) + (127 + LIFT - top) * 128) & (exponent != 0);
        else
            fixed[i] = fixed[i] >> coarser & ~too_deep;
    }
    if (scaled_top > RANGE_HIGHEST || scaled_top - reduce_max(deepest) < RANGE_LOWEST) {
        row->needs_fallback = 1;
        return;
    }
    store_in_order(row->as.fixed.room + block * BLOCK, room);
    store_in_order(row->as.fixed.gaps + block * BLOCK, gaps);
    UNROLLED for (int i = 0; i < HALF_BLOCK_VECTORS; i++)
        store(row->as.fixed.integers + block * BLOCK + 2 * i * LANES,
              narrow_to_halves(fixed[2 * i] & 0xFFFF, fixed[2 * i + 1] & 0xFFFF));
    row->units[block] = float_of((scaled_top - ROW_DEPTH + coarser) << 23);
    row->lifts[block] = float_of((254 + LIFT - top) << 23);
    row->depths[block] = (uint8_t)(ROW_DEPTH - coarser);
}

NOINLINE void pack_truncating_row(int lifted, const Cube *cube, int blocks, PackedRow *row)
{
    vu16 halves[2][FLOAT_KC / VECTOR_BYTES];
    for (int i = 0; i < FLOAT_KC / VECTOR_BYTES; i++)
        decode(cube->a, load(row->codes + i * VECTOR_BYTES), &halves[0][i], &halves[1][i]);
    for (int block = 0; block < blocks; block++) {
        vi tagged[BLOCK_VECTORS];
        UNROLLED for (int i = 0; i < BLOCK_VECTORS; i++)
            tagged[i] = load16((const uint16_t *)halves[i / HALF_BLOCK_VECTORS] + block * BLOCK_PAIRS +
                               i % HALF_BLOCK_VECTORS * LANES);
        pack_row_block(lifted, cube->bits, tagged, block, row);
    }
}
