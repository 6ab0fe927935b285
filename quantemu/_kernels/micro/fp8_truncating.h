/* The truncating accumulator as 16-bit integer dot products.

   In a block, `top` is the exponent of the largest element, and an element's `depth` is how far its last set bit lies
   below `top`. No product reaches 2^(top_a + top_b + 2), so one whose depths add up to at most EXACT_DEPTH keeps
   every bit when it is cut. If all 32 do, the block's sum is an exact dot product.

   - A column's block is fixed point with its last bit at EXACT_DEPTH. The upper 14 bits are its `integers`. The lower
     RESIDUAL_BITS are rarely set; the steps that have any are listed, and multiplied first.
   - A row's block takes the finest unit that keeps the dot product inside int32, and has no residuals.
   - `depths` is the greatest depth in a vector of columns, and `room` what each element of a row leaves of
     EXACT_DEPTH. Where a depth exceeds the room, or the row doesn't fit its unit, that vector is redone in two passes.
     `panel_depths` clears a whole micro_panel at once.

   Everything that is not `needs_fallback` stays a multiple of 2^-100 and below 2^120, so nothing here overflows or underflows.
   A term is below 2^87, so it cannot move a sum that has reached 2^110: sums that were tame remain so. */

enum {
    EXACT_DEPTH = 22,
    RESIDUAL_BITS = 10,
    COLUMN_DEPTH = EXACT_DEPTH - RESIDUAL_BITS,
    ROW_DEPTH = 14,                     /* the most that int16 holds */
    ROW_WEIGHT = 1 << (30 - COLUMN_DEPTH), /* a row's magnitudes must sum to less */
    RANGE_LOWEST = 127 - 50,             /* biased exponents of a scaled block's last bit and top */
    RANGE_HIGHEST = 127 + 40
};

enum { HALF_BLOCK_VECTORS = BLOCK_PAIRS / LANES, BLOCK_VECTORS = BLOCK / LANES };

/* `tagged` holds the block's elements in the order of pairs. */
INLINE void pack_fixed_block(const vi tagged[BLOCK_VECTORS], int block, PackedRow *row)
{
    vi fixed[BLOCK_VECTORS], room[BLOCK_VECTORS], largest = {0}, deepest = {0}, weights = {0};
    UNROLLED for (int i = 0; i < BLOCK_VECTORS; i++)
        largest = maximum(largest, tagged[i] & 0x7FFF);
    int top = reduce_max(largest) >> 7, scale = row->scales[block];
    if (top == 0xFF || scale == NAN_SCALE) {
        row->needs_fallback = 1;
        return;
    }
    if (top == 0) /* all zero, so any top and scale will do */
        top = scale = row->scales[block] = UNIT_SCALE;

    float to_fixed = float_of((254 + ROW_DEPTH - top) << 23);
    UNROLLED for (int i = 0; i < BLOCK_VECTORS; i++) {
        vi exponent = tagged[i] >> 7 & 0xFF, depth = top - exponent + (tagged[i] & FRACTION_TAG);
        deepest = maximum(deepest, depth & (exponent != 0));
        room[i] = choose(exponent != 0, EXACT_DEPTH - depth, splat(INT8_MAX)) & 0xFF;
        fixed[i] = to_integer((vf)((vu)(tagged[i] & VALUE_BITS) << 16) * to_fixed);
        weights += maximum(fixed[i], -fixed[i]);
    }
    int depth = reduce_max(deepest), weight = reduce_add(weights);
    int coarser = (weight >= ROW_WEIGHT) + (weight >= 2 * ROW_WEIGHT), scaled_top = top + scale - UNIT_SCALE;
    if (scaled_top > RANGE_HIGHEST || scaled_top - depth < RANGE_LOWEST) {
        row->needs_fallback = 1;
        return;
    }
    UNROLLED for (int i = 0; i < HALF_BLOCK_VECTORS; i++) {
        int at = block * BLOCK + 2 * i * LANES;
        vi rooms = narrow_to_halves(room[i] | room[HALF_BLOCK_VECTORS + i] << 8, (vi){0});
        memcpy(row->as.fixed.room + at, &rooms, 2 * LANES);
        store(row->as.fixed.integers + at,
              narrow_to_halves(fixed[2 * i] >> coarser & 0xFFFF, fixed[2 * i + 1] >> coarser & 0xFFFF));
    }
    row->units[block] = float_of((scaled_top - ROW_DEPTH + coarser) << 23);
    if (depth > ROW_DEPTH - coarser)
        row->as.fixed.room[block * BLOCK] = -1;
}

static void pack_fixed_row(const Cube *cube, int blocks, PackedRow *row)
{
    const CodeTable *table = cube->a;
    vu16 halves[2][FLOAT_KC / VECTOR_BYTES];
    for (int i = 0; i < FLOAT_KC / VECTOR_BYTES; i++)
        decode(table, load(row->codes + i * VECTOR_BYTES), &halves[0][i], &halves[1][i]);
    for (int block = 0; block < blocks; block++) {
        vi tagged[BLOCK_VECTORS];
        UNROLLED for (int i = 0; i < BLOCK_VECTORS; i++)
            tagged[i] = load16((const uint16_t *)halves[i / HALF_BLOCK_VECTORS] + block * BLOCK_PAIRS +
                               i % HALF_BLOCK_VECTORS * LANES);
        pack_fixed_block(tagged, block, row);
    }
}

INLINE vi larger_half(vi16 pairs) { return maximum((vi)pairs & 0xFFFF, (vi)pairs >> 16); }

/* Prepare one vector of a block, mark the steps that have residuals, and return a mask of the needs_fallback columns. */
INLINE vi pack_fixed_vector(const CodeTable *table, const vi *quads, vi scales, int v, FixedBlock *block,
                               unsigned *residual_steps)
{
    vu16 *pairs = block->values[v];
    decode_block(table, quads, pairs);
    vi16 largest = {0}, deepest = {0};
    for (int step = 0; step < BLOCK_PAIRS; step++)
        largest = maximum16(largest, (vi16)(pairs[step] & 0x7FFF));
    vi top = larger_half(largest) >> 7, needs_fallback = (top == 0xFF) | (scales == NAN_SCALE);
    vi idle = (top == 0) | needs_fallback;
    top = choose(idle, splat(UNIT_SCALE), top);
    scales = choose(idle, splat(UNIT_SCALE), scales);

    vi16 tops = (vi16)(top | top << 16);
    vf to_fixed = (vf)((254 + EXACT_DEPTH - top) << 23);
    for (int q = 0; q < BLOCK_QUADS; q++) {
        vi16 depths[2];
        UNROLLED for (int odd = 0; odd < 2; odd++) {
            int step = odd * BLOCK_QUADS + q;
            vu16 tagged = pairs[step] & ~(vu16)needs_fallback;
            vi16 exponent = (vi16)(tagged >> 7 & 0xFF);
            depths[odd] = (tops - exponent + (vi16)(tagged & FRACTION_TAG)) & (exponent != 0);
            deepest = maximum16(deepest, depths[odd]);

            pairs[step] = tagged & VALUE_BITS;
            vu low = (vu)to_integer(low_value(pairs[step]) * to_fixed);
            vu high = (vu)to_integer(high_value(pairs[step]) * to_fixed);
            vi residuals = (vi)((low & 0xFFFF) | high << 16) & ((1 << RESIDUAL_BITS) - 1) * 0x10001;
            block->integers[step][v] =
                (vi)((low >> RESIDUAL_BITS & 0xFFFF) | (high << (16 - RESIDUAL_BITS) & 0xFFFF0000));
            block->residuals[step][v] = residuals;
            *residual_steps |= (unsigned)any_bits(residuals) << step;
        }
        int32_t four_depths = reduce_max_bytes((vi)((vu16)depths[0] | (vu16)depths[1] << 8));
        memcpy(block->depths[v] + 4 * q, &four_depths, 4);
    }
    vi scaled_top = top + scales - UNIT_SCALE;
    block->units[v] = (vf)((vu)(scaled_top - COLUMN_DEPTH) << 23);
    block->scales[v] = (vf)(scales << 23);
    return needs_fallback | (scaled_top > RANGE_HIGHEST) | (scaled_top - larger_half(deepest) < RANGE_LOWEST);
}

static void pack_fixed_micro_panel(const Cube *cube, int blocks, int micro_panel, void *memory)
{
    const CodeTable *table = cube->b;
    FloatPanel *panel = memory;
    vi needs_fallback = {0};
    for (int b = 0; b < blocks; b++) {
        FixedBlock *block = &panel->as.fixed[micro_panel][b];
        unsigned steps = 0;
        for (int v = 0; v < TILE_VECTORS; v++) {
            int vector = micro_panel * TILE_VECTORS + v;
            needs_fallback |= pack_fixed_vector(table, panel->quads + first_quad(blocks, b, vector),
                                         load(panel->scales[b] + vector * LANES), v, block, &steps);
        }
        for (int k = 0; k < BLOCK; k++) {
            int8_t deepest = block->depths[0][k];
            UNROLLED for (int v = 1; v < TILE_VECTORS; v++)
                deepest = block->depths[v][k] > deepest ? block->depths[v][k] : deepest;
            block->panel_depths[k] = deepest;
        }
        for (block->residual_count = 0; steps; steps &= steps - 1)
            block->residual_steps[block->residual_count++] = (uint8_t)__builtin_ctz(steps);
    }
    panel->needs_fallback[micro_panel] = any_bits(needs_fallback);
}

/* Whether running sums are zero, or large enough to be multiples of 2^-100 and far from overflow. */
INLINE int sums_in_range(const float *state, int height)
{
    vi needs_fallback = {0};
    for (int r = 0; r < height; r++)
        UNROLLED for (int v = 0; v < TILE_VECTORS; v++) {
            vi magnitude = load(state + r * PANEL + v * LANES) & MAGNITUDE;
            needs_fallback |= (magnitude > bits_of(0x1p110f)) | ((vu)magnitude - 1 < (uint32_t)bits_of(0x1p-77f));
        }
    return !any_bits(needs_fallback);
}

/* cut(u, u), where u = cut(sum, lead) + cut(term, lead). Needs TRUNCATING_MODE. */
INLINE vf add_in_range(vf sum, vf term)
{
    vi lead = maximum((vi)sum & EXPONENT, (vi)term & EXPONENT);
    vf to_steps = (vf)((277u << 23) - (vu)lead);
    return to_float(to_integer(sum * to_steps) + to_integer(term * to_steps)) * 0x1p-23f * (vf)lead;
}

typedef vf Terms[MR][TILE_VECTORS];

INLINE void fixed_block_terms(const int height, const PackedRow *rows, int b, const FixedBlock *block, Terms terms)
{
    const char *packed = (const char *)(rows->as.fixed.integers + b * BLOCK);
    Sums sums;
    FOR_TILE(height, r, v) sums[r][v] = (vi){0};
    if (block->residual_count) {
        const uint8_t *step = block->residual_steps, *end = step + block->residual_count;
        FOR_TILE(height, r, v) PIN(sums[r][v]);
        NOT_UNROLLED do
            dot_step(PAIRS, height, packed + 4 * *step, sizeof *rows, block->residuals[*step], sums);
        while (++step != end);
        FOR_TILE(height, r, v) PIN(sums[r][v]);
        FOR_TILE(height, r, v) sums[r][v] >>= RESIDUAL_BITS;
    }
    FOR_TILE(height, r, v) PIN(sums[r][v]);
    dot_steps(PAIRS, height, packed, sizeof *rows, block->integers[0], BLOCK, 0, sums);
    FOR_TILE(height, r, v) terms[r][v] = to_float(sums[r][v]) * rows[r].units[b] * block->units[v];
}

/* Replace one row's terms for a block wherever a product may have been cut. */
NOINLINE void redo_terms(const Cube *cube, const PackedRow *row, int b, const FixedBlock *block, vf *terms)
{
    unsigned vectors = 0;
    UNROLLED for (int v = 0; v < TILE_VECTORS; v++)
        vectors |= (unsigned)any_greater(block->depths[v], row->as.fixed.room + b * BLOCK) << v;
    for (; vectors; vectors &= vectors - 1) {
        int v = __builtin_ctz(vectors);
        vf sum = truncated_block_sum(24, cube->a->values, row->codes + b * BLOCK, block->values[v]);
        terms[v] = sum * float_of(row->scales[b] << 23) * block->scales[v];
    }
}

static void fixed_tile(const Cube *cube, const PackedRow *rows, int height, void *memory, int micro_panel,
                       int count, float *state)
{
    const FixedBlock *blocks = ((FloatPanel *)memory)->as.fixed[micro_panel];
    Terms terms[KC_BLOCKS];
    for (int b = 0; b < count; b++) {
#define CALL(constant) fixed_block_terms(constant, rows, b, blocks + b, terms[b])
        FOR_TILE_HEIGHT(height, CALL)
#undef CALL
    }

    /* Listed without a branch, since which ones need redoing is as good as random. */
    unsigned redo = 0;
    for (int r = 0; r < height; r++)
        for (int b = 0; b < count; b++)
            redo |= (unsigned)any_greater(blocks[b].panel_depths, rows[r].as.fixed.room + b * BLOCK)
                    << (r * KC_BLOCKS + b);
    for (; redo; redo &= redo - 1) {
        int r = __builtin_ctz(redo) / KC_BLOCKS, b = __builtin_ctz(redo) % KC_BLOCKS;
        redo_terms(cube, rows + r, b, blocks + b, terms[b][r]);
    }

    for (int b = 0; b < count; b++)
        for (int r = 0; r < height; r++)
            UNROLLED for (int v = 0; v < TILE_VECTORS; v++) {
                vf *sum = (vf *)(state + r * PANEL) + v;
                *sum = add_in_range(*sum, terms[b][r][v]);
            }
}

static int suits_fixed(const GemmShape *shape)
{
    return shape->operands == FP8_OPERANDS && shape->cube->accumulator == TRUNCATING && shape->cube->bits == 24;
}

FLOAT_KERNEL(fp8_truncating, suits_fixed, pack_fixed_row, pack_fixed_micro_panel, fixed_tile);
