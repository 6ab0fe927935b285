/* Weights as one-byte logarithms (see CodeTable), for the two truncating FP8 kernels. Adding a row's logarithms to
   them gives the exponent of each column's largest product, and so the place of the cut, without multiplying.

   A *cell* is one block of one row and one vector of columns. In a block, `top` is the largest element's exponent.
   Whatever needs no fallback stays a multiple of 2^-100 and below 2^120, so nothing overflows or underflows.
   A term is below 2^87, so it cannot move a sum that has reached 2^110: sums that were in range remain so. */

enum {
    RANGE_LOWEST = 127 - 50, /* biased exponents of a scaled block's last bit and top */
    RANGE_HIGHEST = 127 + 40,
    COLUMN_DEPTH = 13, /* a column's unit is so many bits below its top */
    LIFT = 60          /* a row's top, when it multiplies logarithms made floats; so no product is subnormal */
};

INLINE vi each_byte(int value) { return (vi)((vu8){0} + (uint8_t)value); }

INLINE vi largest_byte(vi bytes)
{
    bytes = maximum8(bytes, (vi)((vu)bytes >> 16));
    return maximum8(bytes, (vi)((vu)bytes >> 8)) & 0xFF;
}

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

/* Fill in one vector's logarithms, tops and units, and return a mask of the columns that need the fallback. */
INLINE vi pack_logs(const int is_e4m3, const CodeTable *table, const vi *quads, vi scales, int v, FixedBlock *block)
{
    vi largest = {0}, minus_zeros = {0};
    UNROLLED for (int q = 0; q < BLOCK_QUADS; q++) {
        vi codes = quads[q * TILE_VECTORS];
        largest = maximum8(largest, block->logs[v][q] = to_logs(is_e4m3, table, codes));
        minus_zeros |= (vi)((vu8)codes == 0x80);
    }
    largest = largest_byte(largest);
    vi scaled_top = (largest >> 3) + scales + table->log_exponent, used = largest != 0;
    block->tops[v] = largest >> 3;
    block->units[v] = (vf)((vi)((vu)(scaled_top - COLUMN_DEPTH) << 23) & used);
    block->is_decoded[v] = 0;
    vi out_of_range = (scaled_top > RANGE_HIGHEST) | (scales < RANGE_LOWEST - table->unit_exponent);
    vi special = (largest > table->largest_log) | (scales == NAN_SCALE);
    if (!is_e4m3 && table->tagged[0x80] & 0x7FFF) /* HiFloat8 keeps its NaN there */
        special |= minus_zeros;
    return (out_of_range & used) | special;
}

/* Define the PackFloatBlock `name`, from a function of pack_logs's form. */
#define PACK_BLOCK(name, pack_vector)                                                             \
    static int name(const Cube *cube, int blocks, int b, int micro_panel, void *restrict memory)  \
    {                                                                                             \
        FloatPanel *panel = memory;                                                               \
        FixedBlock *block = &panel->as.fixed[micro_panel][b];                                     \
        const CodeTable *restrict table = cube->b;                                                \
        vi needs_fallback = {0};                                                                  \
        block->deep_count = 0;                                                                    \
        NOT_UNROLLED for (int v = 0; v < TILE_VECTORS; v++) {                                     \
            const vi *quads = panel->quads + first_quad(blocks, b, micro_panel * TILE_VECTORS) + v; \
            vi scales = column_scales(panel, b, micro_panel * TILE_VECTORS + v);                  \
            needs_fallback |= table->is_e4m3 ? pack_vector(1, table, quads, scales, v, block)     \
                                             : pack_vector(0, table, quads, scales, v, block);    \
        }                                                                                         \
        return any_bits(needs_fallback);                                                          \
    }

/* Where a cell's products are cut. A step is the last bit that is kept. */
typedef struct {
    vf to_steps; /* from a lifted element of the row, times a logarithm whose bits are shifted into a float */
    vi shift;    /* a step's exponent, in the product of the row's and the column's units */
    vi unknown;  /* not 0 where the largest product is too small to be found so */
} Cut;

INLINE Cut find_cut(int bits, const PackedRow *row, int b, const FixedBlock *block, int v)
{
    vi largest = {0};
    UNROLLED for (int q = 0; q < BLOCK_QUADS; q++) {
        vi gaps = splat(load_word(row->as.fixed.gaps + b * BLOCK + 4 * q));
        largest = maximum8(largest, excess8(block->logs[v][q], gaps));
    }
    largest = largest_byte(largest);
    vi lead = (largest + 7) >> 3;
    return (Cut){(vf)((2 * 127 - LIFT + bits - 1 - lead) << 23),
                 lead - block->tops[v] + (row->depths[b] + COLUMN_DEPTH - (bits - 1)),
                 (largest < 8) & (vi)block->units[v]};
}

/* A cell's term, from the sum of its cut products. */
INLINE vf term_of(vi steps, vi shift, const PackedRow *row, int b, const FixedBlock *block, int v)
{
    return to_float(steps) * (vf)((shift + 127) << 23) * row->units[b] * block->units[v];
}

/* A cell's term by the definition. */
NOINLINE vf redo_cell(const Cube *cube, const PackedRow *row, FloatPanel *panel, int blocks, int b, int vector)
{
    FixedBlock *block = &panel->as.fixed[vector / TILE_VECTORS][b];
    int v = vector % TILE_VECTORS;
    if (!block->is_decoded[v])
        decode_values(cube->b, panel->quads + first_quad(blocks, b, vector), block->values[v]);
    block->is_decoded[v] = 1;
    vf sum = truncated_block_sum(cube->bits, cube->a->values, row->codes + b * BLOCK, block->values[v]);
    return sum * float_of(row->scales[b] << 23) * (vf)(column_scales(panel, b, vector) << 23);
}

/* Whether running sums are zero, or large enough to be multiples of 2^-100 and far from overflow. */
INLINE int sums_in_range(const float *state, int height)
{
    vi outside = {0};
    for (int r = 0; r < height; r++)
        UNROLLED for (int v = 0; v < TILE_VECTORS; v++) {
            vi magnitude = load(state + r * PANEL + v * LANES) & MAGNITUDE;
            outside |= (magnitude > bits_of(0x1p110f)) | ((vu)magnitude - 1 < (uint32_t)bits_of(0x1p-77f));
        }
    return !any_bits(outside);
}

/* cut(u, u), where u = cut(sum, lead) + cut(term, lead). Needs TRUNCATING_MODE. */
INLINE vf add_in_range(int bits, vf sum, vf term)
{
    vi lead = maximum((vi)sum & EXPONENT, (vi)term & EXPONENT);
    vf to_steps = (vf)(((253u + bits) << 23) - (vu)lead);
    vf steps = to_float(to_integer(sum * to_steps) + to_integer(term * to_steps));
    return (vf)((vi)steps & leading_bits(bits)) * last_bit(bits) * (vf)lead;
}

/* A tile's integer sums over one block, and the terms that they give. */
typedef struct {
    Sums sums;
    vf terms[MR][TILE_VECTORS];
} Cells;

INLINE void add_terms_of_width(int bits, const Cells *cells, int height, int blocks, vf *state)
{
    for (int b = 0; b < blocks; b++)
        for (int r = 0; r < height; r++)
            UNROLLED for (int v = 0; v < TILE_VECTORS; v++)
                state[r * PANEL_VECTORS + v] = add_in_range(bits, state[r * PANEL_VECTORS + v], cells[b].terms[r][v]);
}

NOINLINE void add_terms(int bits, const Cells *cells, int height, int blocks, float *state)
{
    if (bits == 24)
        add_terms_of_width(24, cells, height, blocks, (vf *)state);
    else
        add_terms_of_width(bits, cells, height, blocks, (vf *)state);
}
