/* The truncating accumulator as 16-bit integer dot products, with sparse corrections.

   An element's `depth` is how far its last set bit lies below its block's top. No product reaches
   2^(top_a + top_b + 2), so one whose depths add up to at most bits - 2 loses nothing when it is cut. Each block of a
   row or column becomes int16, and a cell's sum is their dot product, but for two kinds of k:

   - A *deep* k is one where some column of a vector is too deep for int16. It is left out, and added as floats.
   - A *suspect* is one where the deepest of those columns exceeds the `room` that a row's element leaves, or where
     that element is itself too deep. Its products are taken out of the sum, cut as the definition says, and added. */

enum {
    ROW_DEPTH = 14,                                      /* the most that int16 holds */
    ROW_WEIGHT = INT32_MAX / (16 << (COLUMN_DEPTH - 3)), /* a row's magnitudes may sum to this */
    ALWAYS_SUSPECT = 64,                                 /* as a depth */
    MOST_SUSPECTS = 6                                    /* with more, redoing the whole cell is faster */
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

/* `tagged` holds the block's elements in the order of pairs. For fp8_gemv.h they are stored `lifted`, as bfloat16. */
INLINE void pack_row_block(int lifted, int bits, const vi tagged[BLOCK_VECTORS], int block, PackedRow *row)
{
    vi fixed[BLOCK_VECTORS], room[BLOCK_VECTORS], gaps[BLOCK_VECTORS], largest = {0}, deepest = {0}, weights = {0};
    UNROLLED for (int i = 0; i < BLOCK_VECTORS; i++)
        largest = maximum(largest, tagged[i] & 0x7FFF);
    int top = reduce_max(largest) >> 7, scale = row->scales[block];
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
        room[i] = (bits - 2 - depth) | (depth > ROW_DEPTH - coarser);
        room[i] = choose(exponent != 0, maximum(room[i], splat(-1)), splat(INT8_MAX));
        /* With this nudge, two fractions sum to 8 or more exactly when the significands multiply to 2 or more. */
        fraction -= (fraction >= 2) & (fraction <= 5);
        gaps[i] = minimum(8 * (top - exponent) + 7 - fraction, splat(UINT8_MAX));
        fixed[i] = lifted ? ((tagged[i] & VALUE_BITS) + (127 + LIFT - top) * 128) & (exponent != 0) : fixed[i] >> coarser;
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

static void pack_fixed_row(const Cube *cube, int blocks, PackedRow *row) { pack_truncating_row(0, cube, blocks, row); }

/* Element k of each column, as fp8_gemv.h makes it from its logarithm but 2^8 times as large, and tiny values too. */
INLINE vf log_value(const CodeTable *table, const vi *logs, const vi *quads, unsigned k)
{
    vi log = logs[k / 4] >> k % 4 * 8 & 0xFF;
    log += look_up_nibbles(table->log_offsets, minimum(log, splat(8)));
    return (vf)(log << 20 | sign_of((vi)((vu)quads[k / 4 * TILE_VECTORS] << (24 - k % 4 * 8 + table->sign_shift))));
}

/* Take the deep k out of a vector's integers, and list them. */
INLINE void list_deep(const CodeTable *table, const vi *quads, int v, FixedBlock *block)
{
    static const int8_t limits[BLOCK] = {[0 ... BLOCK - 1] = COLUMN_DEPTH};
    for (uint32_t deep = greater_bytes(block->depths[v], limits); deep; deep &= deep - 1) {
        unsigned k = (unsigned)__builtin_ctz(deep), at = (unsigned)pair_position((int)k);
        if (block->deep_count == MOST_DEEP) {
            block->depths[v][k] = ALWAYS_SUSPECT;
            continue;
        }
        block->integers[at / 2][v] &= (int32_t)(0xFFFF0000 >> at % 2 * 16);
        block->deep_k[block->deep_count] = (uint8_t)k;
        block->deep_vector[block->deep_count] = (uint8_t)v;
        vf to_units = (vf)((2 * 127 - 8 - LIFT + COLUMN_DEPTH - block->tops[v]) << 23);
        block->deep[block->deep_count++] = log_value(table, block->logs[v], quads, k) * 0x1p60f * to_units;
    }
}

INLINE vi pack_fixed_vector(const int is_e4m3, const CodeTable *table, const vi *quads, vi scales, int v,
                            FixedBlock *block)
{
    /* By a logarithm below 8, or by 8 plus its fraction. Zero has no depth, and tiny values are always suspects. */
    static const int8_t significands[16] = {0, 0, 0, 0, 0, 0, 0, 0, 64, 72, 80, 88, 96, 104, 112, 120};
    static const int8_t fraction_bits[16] = {-64, [1 ... 7] = ALWAYS_SUSPECT, -1, 2, 1, 2, 0, 2, 1, 2};
    vi needs_fallback = pack_logs(is_e4m3, table, quads, scales, v, block), depths[BLOCK_QUADS];
    vu8 ceilings = (vu8)((vu)(8 * block->tops[v] + 7) * 0x01010101);
    UNROLLED for (int q = 0; q < BLOCK_QUADS; q++) {
        vi logs = block->logs[v][q], signs = signs_of(is_e4m3, table, quads[q * TILE_VECTORS]);
        vi shifts = add_bytes((vi)((vu)(ceilings - (vu8)logs) >> 3) & each_byte(31), each_byte(1));
        vi index = minimum8(logs, (logs & each_byte(7)) | each_byte(8));
        depths[q] = add_bytes(shifts, look_up_nibbles(fraction_bits, index));
        widen_and_shift(with_signs(look_up_nibbles(significands, index), signs), shifts, &block->integers[q][v],
                        &block->integers[BLOCK_QUADS + q][v]);
    }
    store_byte_maxima(block->depths[v], depths);
    return needs_fallback;
}

PACK_BLOCK(pack_fixed_integers, pack_fixed_vector)

static int pack_fixed_block(const Cube *cube, int blocks, int b, int micro_panel, void *memory)
{
    FloatPanel *panel = memory;
    int needs_fallback = pack_fixed_integers(cube, blocks, b, micro_panel, panel);
    for (int v = 0; v < TILE_VECTORS; v++)
        list_deep(cube->b, panel->quads + first_quad(blocks, b, micro_panel * TILE_VECTORS + v), v,
                  &panel->as.fixed[micro_panel][b]);
    return needs_fallback;
}

/* Return a bit for each cell that has suspects, the first cell's lowest. */
INLINE uint32_t multiply_block(const int height, const PackedRow *rows, int b, const FixedBlock *block, Cells *cells)
{
    Sums sums;
    FOR_TILE(height, r, v) sums[r][v] = (vi){0};
    FOR_TILE(height, r, v) PIN(sums[r][v]);
    dot_steps(PAIRS, height, (const char *)(rows->as.fixed.integers + b * BLOCK), sizeof *rows, block->integers[0],
              BLOCK, 0, sums);
    FOR_TILE(height, r, v) {
        cells->sums[r][v] = sums[r][v];
        cells->terms[r][v] = to_float(sums[r][v]) * rows[r].units[b] * block->units[v];
    }
    for (int i = 0; i < block->deep_count; i++) {
        int k = block->deep_k[i], v = block->deep_vector[i];
        UNROLLED for (int r = 0; r < height; r++) {
            int is_safe = block->depths[v][k] <= rows[r].as.fixed.room[b * BLOCK + k];
            vi element = splat(rows[r].as.fixed.integers[b * BLOCK + pair_position(k)] & -is_safe);
            cells->sums[r][v] = wrapping_add(cells->sums[r][v], to_integer(to_float(element) * block->deep[i]));
            cells->terms[r][v] = to_float(cells->sums[r][v]) * rows[r].units[b] * block->units[v];
        }
    }
    uint32_t found = 0;
    UNROLLED for (int r = height - 1; r >= 0; r--)
        UNROLLED for (int v = TILE_VECTORS - 1; v >= 0; v--)
            found += found + (greater_bytes(block->depths[v], rows[r].as.fixed.room + b * BLOCK) != 0);
    return found;
}

/* The term of a cell that has suspects, from its dot product. */
INLINE vf correct_cell(const Cube *cube, const PackedRow *row, FloatPanel *panel, int micro_panel, int blocks, int b,
                       int v, vi sum)
{
    const FixedBlock *block = &panel->as.fixed[micro_panel][b];
    const vi *quads = panel->quads + first_quad(blocks, b, micro_panel * TILE_VECTORS) + v;
    uint32_t suspects = greater_bytes(block->depths[v], row->as.fixed.room + b * BLOCK);
    if (__builtin_popcount(suspects) > MOST_SUSPECTS)
        return redo_cell(cube, row, panel, blocks, b, micro_panel * TILE_VECTORS + v);
    Cut cut = find_cut(cube->bits, row, b, block, v);
    if (any_bits(cut.unknown))
        return redo_cell(cube, row, panel, blocks, b, micro_panel * TILE_VECTORS + v);
    vf to_steps = cut.to_steps * 0x1p-8f;
    vi steps = {0};
    do {
        unsigned k = (unsigned)__builtin_ctz(suspects), at = k % 2 * BLOCK_PAIRS + k / 2;
        float element = cube->a->values[row->codes[b * BLOCK + k]] * row->lifts[b];
        steps += to_integer(element * log_value(cube->b, block->logs[v], quads, k) * to_steps);
        uint32_t negated = (uint32_t)(uint16_t)-row->as.fixed.integers[b * BLOCK + at] << at % 2 * 16;
        sum = dot_pairs(sum, block->integers[at / 2][v], splat((int32_t)negated));
    } while (suspects &= suspects - 1);
    /* What is left of the dot product is a whole number of steps. */
    vi right = maximum(cut.shift, (vi){0});
    return term_of(steps + (vi)((vu)(sum >> right) << (vu)(right - cut.shift)), cut.shift, row, b, block, v);
}

static void fixed_tile(const Cube *cube, const PackedRow *rows, int height, void *memory, int micro_panel, int blocks,
                       float *state)
{
    /* Cells with suspects are gathered as bits, without a branch, since which ones they are is as good as random. */
    enum { BLOCK_BITS = 8 * TILE_VECTORS, WORD_BLOCKS = 64 / BLOCK_BITS };
    FloatPanel *panel = memory;
    Cells cells[KC_BLOCKS];
    for (int first = 0; first < blocks; first += WORD_BLOCKS) {
        uint64_t found = 0;
        for (int b = first; b < least(first + WORD_BLOCKS, blocks); b++) {
#define CALL(constant) \
    found |= (uint64_t)multiply_block(constant, rows, b, &panel->as.fixed[micro_panel][b], cells + b) << (b - first) * BLOCK_BITS
            FOR_TILE_HEIGHT(height, CALL)
#undef CALL
        }
        for (; found; found &= found - 1) {
            unsigned cell = (unsigned)__builtin_ctzll(found), v = cell % TILE_VECTORS;
            unsigned b = first + cell / BLOCK_BITS, r = cell % BLOCK_BITS / TILE_VECTORS;
            cells[b].terms[r][v] = correct_cell(cube, rows + r, panel, micro_panel, blocks, b, v, cells[b].sums[r][v]);
        }
    }
    add_terms(cube->bits, cells, height, blocks, state);
}

static int suits_fixed(const GemmShape *shape)
{
    return shape->operands == FP8_OPERANDS && shape->cube->accumulator == TRUNCATING;
}

FLOAT_KERNEL(fp8_truncating, MR, .applies = suits_fixed, .floats = {pack_fixed_row, pack_fixed_block, fixed_tile});
