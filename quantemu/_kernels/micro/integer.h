/* Exact integer products, and the ways in which a group's sums join the result.
   A K block of int4 operands cannot overflow 16-bit sums of pairs. */

typedef struct {
    vi weights[MAX_KC / 4 * PANEL_VECTORS];
    ColumnTerms terms[MICRO_PANELS];
    uint8_t staging[PANEL * MAX_KC];
} IntegerPanel;

#define HEIGHT_OF(form) ((form) == WINOGRAD ? (int)WINOGRAD_MR : (int)MR)

INLINE void put_integers(Form form, int8_t *restrict values, int padded, int group, char *restrict packed,
                         RowSums *sums, ptrdiff_t sums_stride)
{
    put_row(form, values, padded, packed);
    memset(values + padded, 0, BLOCK); /* row_term reads whole vectors */
    for (int from = 0; from < padded; from += group, sums += sums_stride) {
        int count = least(group, padded - from);
        *sums = (RowSums){row_sum(values + from, count), form == WINOGRAD ? row_term(values + from, count) : 0};
    }
}

/* Turn int8 values in `low` into their halves, as jobs.SplitSum has them. */
INLINE void split_halves(int8_t *restrict high, int8_t *restrict low, int count)
{
    for (int i = 0; i < count; i++)
        high[i] = (int8_t)(low[i] >> 4), low[i] = (int8_t)((low[i] & 15) - 8);
}

INLINE void pack_integer_row(Form form, const Matrix *matrix, int64_t row, int64_t k, int count, int group, int split,
                             char *packed, RowSums *sums, ptrdiff_t sums_stride)
{
    int8_t values[MAX_KC + BLOCK], high[MAX_KC + BLOCK];
    int padded = round_up(count, BLOCK);
    read_line(matrix, row, k, count, (uint8_t *)values);
    if (split) {
        split_halves(high, values, count);
        memset(high + count, 0, (size_t)(padded - count));
        put_integers(form, high, padded, group, packed, sums++, sums_stride);
        packed += padded * WIDTH_OF(form);
    }
    put_integers(form, values, padded, group, packed, sums, sums_stride);
}

INLINE void pack_integer_panel(Form form, const Matrix *matrix, int64_t column, int columns, int64_t k, int count,
                               IntegerPanel *panel)
{
    fetch_panel(matrix, column, columns, k, count, form, panel->staging, panel->weights);
    int blocks = round_up(count, BLOCK) / BLOCK;
    if (form == WINOGRAD)
        for (int micro_panel = 0; micro_panel < MICRO_PANELS; micro_panel++)
            sum_column_terms(panel->weights + micro_panel * blocks * BLOCK_QUADS * TILE_VECTORS, blocks,
                             panel->terms[micro_panel]);
}

INLINE vi preshift(vi sums, const int32_t *shifts)
{
    vi by = load(shifts);
    return choose(by == 0, sums, maximum(minimum(sums >> (by & 31), splat(INT16_MAX)), splat(INT16_MIN)));
}

INLINE vf add_to_chain(vf state, vi sums, const Accumulation *how, int column)
{
    if (how->shifts)
        sums = preshift(sums, how->shifts + column);
    vf term = to_float(sums) * (vf)load(how->scales + column);
    term = bounded(term, how->saturate ? bits_of(65504) : EXPONENT, 0);
    return round_to_float16(state + round_to_float16(term));
}

INLINE void multiply_integers(Form form, const int rows, const char *packed, ptrdiff_t pitch, const RowSums *row_sums,
                              const vi *weights, const vi (*terms)[WINOGRAD_VECTORS], int count, ptrdiff_t ahead,
                              const Accumulation *accumulation, int column, vi *state)
{
    Sums sums;
    const int bias = weight_bias(form, LARGEST_INT4);
    if (form == WINOGRAD)
        winograd_tile(rows, packed, pitch, weights, count, ahead, bias, row_sums, terms, sums);
    else
        dot_tile(form, rows, packed, pitch, weights, count, ahead, bias, &row_sums->sum,
                 sizeof *row_sums / sizeof(int32_t), sums);

#define STATE state[r * PANEL_VECTORS + v]
#define COLUMN (column + v * LANES)
    const Accumulation how = *accumulation;
    if (how.kind == ACCUMULATE_SUM && how.first) {
        FOR_STATE(rows, r, v) STATE = sums[r][v];
    } else if (how.kind == ACCUMULATE_SUM) {
        FOR_STATE(rows, r, v) STATE = wrapping_add(STATE, sums[r][v]);
    } else if (how.kind == ACCUMULATE_BLOCK) {
        FOR_STATE(rows, r, v) STATE = (vi)((vf)STATE + to_float(sums[r][v]) * accumulation->row_scales[r]);
    } else if (how.kind == ACCUMULATE_OFFSET) {
        FOR_STATE(rows, r, v) {
            vf centred = to_float(sums[r][v]) - (float)row_sums[r].sum * (vf)load(how.offsets + COLUMN);
            STATE = (vi)((vf)STATE + centred * (vf)load(how.scales + COLUMN));
        }
    } else if (how.in_range) {
        FOR_STATE(rows, r, v) {
            vf term = to_float(sums[r][v]) * (vf)load(how.scales + COLUMN);
            STATE = (vi)round_to_float16((vf)STATE + round_to_float16(term));
        }
    } else {
        FOR_STATE(rows, r, v) STATE = (vi)add_to_chain((vf)STATE, sums[r][v], &how, COLUMN);
    }
#undef STATE
#undef COLUMN
}

INLINE void integer_tile(Form form, const char *packed, int padded, const RowSums *sums, int rows,
                         const IntegerPanel *panel, int columns, int from, int count, const Accumulation *how,
                         vi *state)
{
    /* The next tile's rows follow. Each part of a K block fetches its share of them; `| 1` shows that this isn't 0. */
    const ptrdiff_t width = WIDTH_OF(form), ahead = (HEIGHT_OF(form) * (padded + from) - from) * width | 1;
    for (int micro_panel = 0; micro_panel * NR < columns; micro_panel++) {
        const vi *weights = panel->weights + (micro_panel * padded + from) * width / 4 * TILE_VECTORS;
#define CALL(height)                                                                                      \
    if (height <= HEIGHT_OF(form))                                                                        \
        multiply_integers(form, height, packed + from * width, padded * width, sums, weights,             \
                          panel->terms[micro_panel] + from / BLOCK, count, ahead, how, micro_panel * NR, \
                          state + micro_panel * TILE_VECTORS)
        FOR_TILE_HEIGHT(rows, CALL)
#undef CALL
    }
}

static int is_integer(const GemmShape *shape)
{
    return shape->operands == INT8_OPERANDS || shape->operands == INT4_OPERANDS;
}

static inline int is_int4(const GemmShape *shape) { return shape->operands == INT4_OPERANDS; }

/* Define the GemmKernel `id` that packs both operands in a form, with its three functions. */
#define PACKED_INTEGER_KERNEL(id, form, ...)                                                                       \
    static void id##_pack_a(const Matrix *matrix, int64_t row, int64_t k, int count, int group, int split,         \
                            char *packed, RowSums *sums, ptrdiff_t sums_stride)                                    \
    {                                                                                                              \
        pack_integer_row(form, matrix, row, k, count, group, split, packed, sums, sums_stride);                    \
    }                                                                                                              \
    static void id##_pack_b(const Matrix *matrix, int64_t column, int columns, int64_t k, int count, void *panel)  \
    {                                                                                                              \
        pack_integer_panel(form, matrix, column, columns, k, count, panel);                                        \
    }                                                                                                              \
    static void id##_tile(const char *packed, int padded, const RowSums *sums, int rows, const void *panel,        \
                          int columns, int from, int count, const Accumulation *how, void *state)                  \
    {                                                                                                              \
        integer_tile(form, packed, padded, sums, rows, panel, columns, from, count, how, state);                   \
    }                                                                                                              \
    static const GemmKernel id = {                                                                                 \
        .name = #id, .mr = HEIGHT_OF(form), .nr = NR, .kc = MAX_KC / WIDTH_OF(form),                               \
        .panel_size = sizeof(IntegerPanel), .integer = {WIDTH_OF(form), id##_pack_a, id##_pack_b, id##_tile, NULL}, \
        __VA_ARGS__}

PACKED_INTEGER_KERNEL(int8, INT8_FORM, .applies = is_integer);

/* ACCUMULATE_CHAIN, for a group's sums that ACCUMULATE_SUM has gathered. */
static void accumulate_chain(const int32_t *sums, int rows, const Accumulation *how, float *state)
{
    for (int at = 0; at < rows * PANEL; at += LANES) {
        vf total = (vf)load(state + at);
        if (how->wide)
            total += round_to_float16(to_float(load(sums + at))) * (vf)load(how->scales + at % PANEL);
        else
            total = add_to_chain(total, load(sums + at), how, at % PANEL);
        store(state + at, (vi)total);
    }
}

/* Add a group's term to each column's correction, as jobs.SplitSum has it. */
static void add_to_corrections(const int32_t *weight_sums, const float *scales, double *restrict totals)
{
    for (int column = 0; column < PANEL; column++)
        totals[column] += weight_sums[column] * (double)scales[column];
}

/* state[r] = 16 * state[2r] + state[2r + 1], and then plus the offsets unless they are NULL. */
static void join_halves(float *state, int rows, const float *offsets)
{
    for (int r = 0; r < rows; r++)
        for (int at = 0; at < PANEL; at += LANES) {
            const float *high = state + 2 * r * PANEL + at;
            vf sum = 16 * (vf)load(high) + (vf)load(high + PANEL);
            store(state + r * PANEL + at, (vi)(offsets ? sum + (vf)load(offsets + at) : sum));
        }
}

/* Add the bias with saturation, shift, and convert, each if asked. */
static void finish_integers(void *tile, int rows, const int32_t *bias, const int32_t *shifts, int convert)
{
    vi *sums = tile;
    for (int r = 0; r < rows; r++)
        for (int column = 0; column < PANEL; column += LANES, sums++) {
            vi sum = *sums;
            if (bias) {
                vi addend = load(bias + column), total = wrapping_add(sum, addend);
                sum = choose(((total ^ sum) & (total ^ addend)) < 0, (sum >> 31) ^ INT32_MAX, total);
            }
            if (shifts)
                sum = preshift(sum, shifts + column);
            *sums = convert ? (vi)to_float(sum) : sum;
        }
}
