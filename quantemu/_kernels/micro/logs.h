/* Weights as one-byte logarithms (see CodeTable), for the two truncating FP8 kernels. Adding a row's logarithms to
   them gives the exponent of each column's largest product, and so the place of the cut, without multiplying.

   A *cell* is one block of one row and one vector of columns. In a block, `top` is the largest element's exponent, and
   an element's `depth` is how far its last set bit lies below that.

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

/* Set a vector's units from the exponents of its tops, and return a mask of the columns that need the fallback. */
INLINE vi set_units(const CodeTable *table, FloatPanel *panel, int b, int vector, vi tops, vi used)
{
    vi scales = column_scales(panel, b, vector), scaled_top = tops + scales + table->log_exponent;
    panel->as.logs.units[b][vector] = (vf)((vi)((vu)(scaled_top - COLUMN_DEPTH) << 23) & used);
    vi out_of_range = (scaled_top > RANGE_HIGHEST) | (scales < RANGE_LOWEST - table->unit_exponent);
    return (out_of_range & used) | (scales == NAN_SCALE);
}

/* Where a cell's products are cut. A step is the last bit that is kept. */
typedef struct {
    vf to_steps; /* from a lifted element of the row, times a logarithm whose bits are shifted into a float */
    vi shift;    /* a step's exponent, in the product of the row's and the column's units */
    vi unknown;  /* not 0 where the largest product is too small to be found so */
} Cut;

INLINE Cut find_cut(int bits, const PackedRow *row, int b, const LogPanel *panel, int vector, vi tops)
{
    vi largest = {0};
    UNROLLED for (int q = 0; q < BLOCK_QUADS; q++) {
        vi gaps = splat(load_word(row->as.fixed.gaps + b * BLOCK + 4 * q));
        largest = maximum8(largest, excess8(panel->logs[b][vector][q], gaps));
    }
    largest = largest_byte(largest);
    vi lead = (largest + 7) >> 3;
    return (Cut){(vf)((2 * 127 - LIFT + bits - 1 - lead) << 23),
                 lead - tops + (row->depths[b] + COLUMN_DEPTH - (bits - 1)),
                 (largest < 8) & (vi)panel->units[b][vector]};
}

/* A cell's term, from the sum of its cut products. */
INLINE vf term_of(vi steps, vi shift, const PackedRow *row, int b, const LogPanel *panel, int vector)
{
    return to_float(steps) * (vf)((shift + 127) << 23) * row->units[b] * panel->units[b][vector];
}

/* A cell's term by the definition. */
NOINLINE vf redo_cell(const Cube *cube, const PackedRow *row, FloatPanel *panel, int blocks, int b, int vector)
{
    vu16 *values = panel->as.logs.values[b][vector];
    if (!panel->as.logs.is_decoded[b][vector])
        decode_values(cube->b, quads_of(panel, blocks, b, vector), values);
    panel->as.logs.is_decoded[b][vector] = 1;
    vf sum = truncated_block_sum(cube->bits, cube->a->values, row->codes + b * BLOCK, values);
    return sum * float_of(row->scales[b] << 23) * (vf)(column_scales(panel, b, vector) << 23);
}

/* Whether running sums are zero, or large enough to be multiples of 2^-100 and far from overflow. */
INLINE int sums_in_range(const float *state, int height)
{
    vi outside = {0};
    for (int r = 0; r < height; r++)
        UNROLLED for (int v = 0; v < PANEL_VECTORS; v++) {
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

typedef vf Terms[MR][KC_BLOCKS][PANEL_VECTORS];

INLINE void add_terms_of_width(int bits, const Terms terms, int height, int micro_panels, int blocks, vf *state)
{
    for (int b = 0; b < blocks; b++)
        for (int r = 0; r < height; r++)
            for (int first = 0; first < micro_panels * TILE_VECTORS; first += TILE_VECTORS)
                UNROLLED for (int v = 0; v < TILE_VECTORS; v++) {
                    vf *sum = state + r * PANEL_VECTORS + first + v;
                    *sum = add_in_range(bits, *sum, terms[r][b][first + v]);
                }
}

NOINLINE void add_terms(int bits, const Terms terms, int height, int micro_panels, int blocks, float *state)
{
    if (bits == 24)
        add_terms_of_width(24, terms, height, micro_panels, blocks, (vf *)state);
    else
        add_terms_of_width(bits, terms, height, micro_panels, blocks, (vf *)state);
}
