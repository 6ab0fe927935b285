/* The truncating accumulator as 16-bit integer dot products, with sparse corrections.

   No product reaches 2^(top_a + top_b + 2), so one whose depths add up to at most bits - 2 loses nothing when it is
   cut. Each block of a row or column becomes int16, and a cell's sum is their dot product, but for two kinds of k:

   - A *deep* k is one where some column of a vector is too deep for int16. It is left out, and added as floats.
   - A *suspect* is one where the deepest of those columns exceeds the `room` that a row's element leaves, or where
     that element is itself too deep. Its products are taken out of the sum, cut as the definition says, and added. */

enum {
    ALWAYS_SUSPECT = 64, /* as a depth */
    MOST_SUSPECTS = 6    /* with more, redoing the whole cell is faster */
};

static void pack_fixed_row(const Cube *cube, int blocks, PackedRow *row) { pack_truncating_row(0, cube, blocks, row); }

INLINE vi to_logs(const int is_e4m3, const CodeTable *table, vi codes)
{
    if (is_e4m3) {
        vi magnitudes = codes & each_byte(0x7F);
        return add_bytes(magnitudes, look_up_nibbles(table->log_changes, minimum8(magnitudes, each_byte(8))));
    }
    vi eights = (vi)((vu)codes >> 3) & each_byte(15);
    vi index = (codes & each_byte(7)) ^ look_up_nibbles(table->log_flips, eights);
    vi logs = add_bytes(look_up_nibbles(table->log_starts, eights), index);
    return add_bytes(logs, look_up_nibbles(table->log_changes, index));
}

/* Each code's sign, in the top bit of its byte. */
INLINE vi signs_of(const int is_e4m3, const CodeTable *table, vi codes)
{
    return is_e4m3 ? codes : (vi)((vu)codes << table->sign_shift);
}

/* Fill in a vector's logarithms, tops and units, and return a mask of the columns that need the fallback. */
INLINE vi pack_logs(const int is_e4m3, const CodeTable *table, FloatPanel *panel, const vi *quads, int b, int vector)
{
    vi largest = {0}, minus_zeros = {0};
    UNROLLED for (int q = 0; q < BLOCK_QUADS; q++) {
        vi codes = quads[q * TILE_VECTORS];
        largest = maximum8(largest, panel->as.logs.logs[b][vector][q] = to_logs(is_e4m3, table, codes));
        minus_zeros |= (vi)((vu8)codes == 0x80);
    }
    largest = largest_byte(largest);
    panel->as.logs.tops[b][vector] = largest >> 3;
    vi special = largest > table->largest_log;
    if (!is_e4m3 && table->tagged[0x80] & 0x7FFF) /* HiFloat8 keeps its NaN there */
        special |= minus_zeros;
    return special | set_units(table, panel, b, vector, largest >> 3, largest != 0);
}

/* Where one step of a vector's integers is. */
INLINE vi *integers_of(LogPanel *panel, int b, unsigned vector, unsigned step)
{
    return &panel->integers[vector / TILE_VECTORS][b][step][vector % TILE_VECTORS];
}

/* Fill in a vector's integers from its logarithms, and for each k the greatest depth among its columns. */
INLINE void pack_integers(const int is_e4m3, const CodeTable *table, LogPanel *panel, const vi *quads, int b,
                          int vector)
{
    /* By a logarithm below 8, or by 8 plus its fraction. Zero has no depth, and tiny values are always suspects. */
    static const int8_t significands[16] = {0, 0, 0, 0, 0, 0, 0, 0, 64, 72, 80, 88, 96, 104, 112, 120};
    static const int8_t extra_depths[16] = {-64, [1 ... 7] = ALWAYS_SUSPECT, -1, 2, 1, 2, 0, 2, 1, 2};
    vi depths[BLOCK_QUADS];
    /* The top is shifted by 1. A shift of 32 wraps to 0, but only a value without a significand lies so low. */
    vu8 ceilings = (vu8)((vu)((8 * panel->tops[b][vector] + 15) & 0xFF) * 0x01010101);
    UNROLLED for (int q = 0; q < BLOCK_QUADS; q++) {
        vi logs = panel->logs[b][vector][q], signs = signs_of(is_e4m3, table, quads[q * TILE_VECTORS]);
        vi shifts = (vi)((vu)(ceilings - (vu8)logs) >> 3) & each_byte(31);
        vi index = minimum8(logs, (logs & each_byte(7)) | each_byte(8));
        depths[q] = add_bytes(shifts, look_up_nibbles(extra_depths, index));
        widen_and_shift(with_signs(look_up_nibbles(significands, index), signs), shifts,
                        integers_of(panel, b, vector, q), integers_of(panel, b, vector, BLOCK_QUADS + q));
    }
    store_byte_maxima(panel->depths[b][vector], depths);
}

/* Element k of each column: its logarithm plus 64 as a float's bits, which is right for tiny values too. */
INLINE vf log_value(const CodeTable *table, const vi *logs, const vi *quads, unsigned k)
{
    vi log = logs[k / 4] >> k % 4 * 8 & 0xFF;
    log += look_up_nibbles(table->log_offsets, minimum(log, splat(8)));
    return (vf)(log << 20 | sign_of((vi)((vu)quads[k / 4 * TILE_VECTORS] << (24 - k % 4 * 8 + table->sign_shift))));
}

/* Take the deep k out of the integers, and list them. */
INLINE void list_deep(const CodeTable *table, FloatPanel *whole, int blocks)
{
    static const int8_t limits[BLOCK] = {[0 ... BLOCK - 1] = COLUMN_DEPTH};
    LogPanel *panel = &whole->as.logs;
    uint64_t found = 0;
    int count = 0;
    for (int at = blocks * PANEL_VECTORS - 1; at >= 0; at--)
        found += found + (greater_bytes(panel->depths[at / PANEL_VECTORS][at % PANEL_VECTORS], limits) != 0);
    for (; found; found &= found - 1) {
        unsigned at = (unsigned)__builtin_ctzll(found), b = at / PANEL_VECTORS, vector = at % PANEL_VECTORS;
        vf to_units = (vf)((2 * 127 - 8 - LIFT + COLUMN_DEPTH - panel->tops[b][vector]) << 23);
        uint32_t deep = greater_bytes(panel->depths[b][vector], limits);
        do {
            unsigned k = (unsigned)__builtin_ctz(deep), position = pair_position(k);
            if (count == MOST_DEEP) { /* give every row suspects, and no cut that it can find */
                memset(panel->depths[b][vector], ALWAYS_SUSPECT, BLOCK);
                memset(panel->logs[b][vector], 0, sizeof panel->logs[b][vector]);
                break;
            }
            *integers_of(panel, b, vector, position / 2) &= (int32_t)(0xFFFF0000 >> position % 2 * 16);
            vf values = log_value(table, panel->logs[b][vector], quads_of(whole, blocks, b, vector), k);
            panel->deep_values[count] = values * float_of((127 + LIFT) << 23) * to_units;
            panel->deep[count++] = (Deep){b, vector, b * BLOCK + position};
        } while (deep &= deep - 1);
    }
    panel->deep_count = count;
}

INLINE int pack_fixed_format(const int is_e4m3, const CodeTable *restrict table, FloatPanel *restrict panel, int blocks)
{
    vi needs_fallback = {0};
    FOR_VECTORS(b, vector)
        needs_fallback |= pack_logs(is_e4m3, table, panel, quads_of(panel, blocks, b, vector), b, vector);
    FOR_VECTORS(b, vector) {
        prefetch_some(panel->ahead);
        pack_integers(is_e4m3, table, &panel->as.logs, quads_of(panel, blocks, b, vector), b, vector);
    }
    return any_bits(needs_fallback);
}

static int pack_fixed_panel(const Cube *cube, int blocks, void *memory)
{
    FloatPanel *panel = memory;
    memset(panel->as.logs.is_decoded, 0, sizeof panel->as.logs.is_decoded);
    if (cube->b->is_e4m3 ? pack_fixed_format(1, cube->b, panel, blocks) : pack_fixed_format(0, cube->b, panel, blocks))
        return 1;
    list_deep(cube->b, panel, blocks);
    return 0;
}

/* Each cell's dot product, and the term that it gives. */
typedef struct {
    vi sums[MR][KC_BLOCKS][PANEL_VECTORS];
    Terms terms;
} Cells;

INLINE void set_cell(Cells *cells, const PackedRow *rows, const LogPanel *panel, int r, int b, int vector, vi sum)
{
    cells->sums[r][b][vector] = sum;
    cells->terms[r][b][vector] = to_float(sum) * rows[r].units[b] * panel->units[b][vector];
}

INLINE void multiply_cells(const int height, const PackedRow *rows, const LogPanel *panel, int micro_panels, int blocks,
                           Cells *restrict cells)
{
    /* The next tile's rows are asked for a line at a time. All at once, they would stall this one. */
    enum { ROUNDS = MICRO_PANELS * KC_BLOCKS * BLOCK_PAIRS / 2, SHARE = MR * sizeof(PackedRow) / ROUNDS + 1 };
    uintptr_t next = (uintptr_t)(rows + height);
    for (int micro_panel = 0; micro_panel < micro_panels; micro_panel++)
        NOT_UNROLLED for (int b = 0; b < blocks; b++) {
            const char *words = (const char *)(rows->as.fixed.integers + b * BLOCK), *end = words + 2 * BLOCK;
            const vi *weights = panel->integers[micro_panel][b][0];
            Sums sums;
            FOR_TILE(height, r, v) sums[r][v] = (vi){0};
            FOR_TILE(height, r, v) PIN(sums[r][v]);
            NOT_UNROLLED do {
                UNROLLED for (int step = 0; step < 2; step++, words += 4, weights += TILE_VECTORS)
                    dot_step(PAIRS, height, words, sizeof *rows, weights, sums);
                UNROLLED for (int at = 0; at < SHARE && height > 3; at += CACHE_LINE)
                    __builtin_prefetch((const void *)(next + at));
                next += SHARE;
            } while (words != end);
            FOR_TILE(height, r, v) PIN(sums[r][v]);
            FOR_TILE(height, r, v) set_cell(cells, rows, panel, r, b, micro_panel * TILE_VECTORS + v, sums[r][v]);
        }
    for (int i = 0; i < panel->deep_count; i++) {
        const Deep deep = panel->deep[i];
        UNROLLED for (int r = 0; r < height; r++) {
            vi products = to_integer(to_float(splat(rows[r].as.fixed.integers[deep.position])) * panel->deep_values[i]);
            set_cell(cells, rows, panel, r, deep.block, deep.vector,
                     wrapping_add(cells->sums[r][deep.block][deep.vector], products));
        }
    }
}

INLINE uint32_t suspects_of(const PackedRow *row, const LogPanel *panel, int b, int vector)
{
    return greater_bytes(panel->depths[b][vector], row->as.fixed.room + b * BLOCK);
}

/* The term of a cell that has suspects, from its dot product. */
INLINE vf correct_cell(const Cube *cube, const PackedRow *row, FloatPanel *whole, int blocks, int b, int vector, vi sum)
{
    LogPanel *panel = &whole->as.logs;
    uint32_t suspects = suspects_of(row, panel, b, vector);
    Cut cut = find_cut(cube->bits, row, b, panel, vector, panel->tops[b][vector]);
    if (__builtin_popcount(suspects) > MOST_SUSPECTS || any_bits(cut.unknown))
        return redo_cell(cube, row, whole, blocks, b, vector);
    const vi *quads = quads_of(whole, blocks, b, vector);
    vf to_steps = cut.to_steps * 0x1p-8f; /* log_value's 64 is eight in the exponent */
    vi to_sum = (vi)to_steps + (vi)((vu)cut.shift << 23), steps = {0};
    do {
        unsigned k = (unsigned)__builtin_ctz(suspects);
        float element = cube->a->values[row->codes[b * BLOCK + k]] * row->lifts[b];
        vf products = element * log_value(cube->b, panel->logs[b][vector], quads, k);
        vi was_left_out = splat(row->as.fixed.room[b * BLOCK + k] >> 7);
        steps += to_integer(products * to_steps);
        sum = (vi)((vu)sum - (vu)to_integer(products * (vf)(to_sum & ~was_left_out)));
    } while (suspects &= suspects - 1);
    /* What is left of the dot product is a whole number of steps. */
    vi right = maximum(cut.shift, (vi){0});
    return term_of(steps + (vi)((vu)(sum >> right) << (vu)(right - cut.shift)), cut.shift, row, b, panel, vector);
}

static void fixed_tile(const Cube *cube, const PackedRow *rows, int height, void *memory, int micro_panels, int blocks,
                       float *state)
{
    enum { ROW_CELLS = KC_BLOCKS * PANEL_VECTORS };
    FloatPanel *panel = memory;
    Cells cells;
#define CALL(constant) multiply_cells(constant, rows, &panel->as.logs, micro_panels, blocks, &cells)
    FOR_TILE_HEIGHT(height, CALL)
#undef CALL

    /* Cells with suspects are listed without a branch, since which ones they are is as good as random. */
    uint16_t found[MR * ROW_CELLS];
    size_t count = 0;
    for (int r = 0; r < height; r++)
        for (int b = 0; b < blocks; b++)
            UNROLLED for (int vector = 0; vector < PANEL_VECTORS; vector++) {
                found[count] = (uint16_t)(r * ROW_CELLS + b * PANEL_VECTORS + vector);
                count += suspects_of(rows + r, &panel->as.logs, b, vector) != 0;
            }
    for (size_t i = 0; i < count; i++) {
        unsigned cell = found[i];
        unsigned r = cell / ROW_CELLS, b = cell / PANEL_VECTORS % KC_BLOCKS, vector = cell % PANEL_VECTORS;
        cells.terms[r][b][vector] = correct_cell(cube, rows + r, panel, blocks, b, vector, cells.sums[r][b][vector]);
    }
    add_terms(cube->bits, cells.terms, height, micro_panels, blocks, state);
}

static int suits_fixed(const GemmShape *shape) { return is_float(shape) && shape->cube->accumulator == TRUNCATING; }

FLOAT_KERNEL(fp8_truncating, MR, .applies = suits_fixed, .floats = {pack_fixed_row, pack_fixed_panel, fixed_tile});
