/* Exact integer products, and the ways in which a group's sums join the result.
   A chunk of narrow operands cannot overflow 16-bit sums of pairs. */

typedef struct {
    vi weights[MAX_CHUNK / 4 * PANEL_VECTORS];
    ColumnTerms terms[STRIPS];
    uint8_t staging[PANEL * MAX_CHUNK];
} IntegerPanel;

#define HEIGHT_OF(form) ((form) == CROSSED ? (int)CROSSED_ROWS : (int)TILE_ROWS)

INLINE Form form_of(Packing packing)
{
    return packing == WIDE_OPERANDS ? WIDE_FORM : packing == NARROW_OPERANDS ? NARROW_FORM : CROSSED_FORM;
}

/* Expand CALL(form) with a constant, once for each form that this path has. */
#define FOR_FORM(packing, CALL)               \
    if (form_of(packing) == WIDE_FORM)        \
        CALL(WIDE_FORM);                      \
    else if (form_of(packing) == NARROW_FORM) \
        CALL(NARROW_FORM);                    \
    else                                      \
        CALL(CROSSED_FORM)

INLINE void put_integers(Form form, int8_t *restrict values, int padded, int group, char *restrict packed,
                         RowSums *sums, ptrdiff_t sums_stride)
{
    put_row(form, values, padded, packed);
    memset(values + padded, 0, BLOCK); /* row_term reads whole vectors */
    for (int from = 0; from < padded; from += group, sums += sums_stride) {
        int count = least(group, padded - from);
        *sums = (RowSums){row_sum(values + from, count), form == CROSSED ? row_term(values + from, count) : 0};
    }
}

/* Pack one chunk of a row, and write each group's sums `sums_stride` apart. A split row packs as two, hi then lo. */
static void pack_integer_row(Packing packing, const Matrix *matrix, int64_t row, int64_t k, int count, int group,
                             int split, char *packed, RowSums *sums, ptrdiff_t sums_stride)
{
    int8_t values[MAX_CHUNK + BLOCK], high[MAX_CHUNK + BLOCK];
    int padded = round_up(count, BLOCK);
    read_line(matrix, row, k, count, (uint8_t *)values);
    if (split) {
        for (int i = 0; i < padded; i++)
            high[i] = (int8_t)(values[i] >> 4);
        for (int i = 0; i < count; i++)
            values[i] = (int8_t)((values[i] & 15) - 8);
        put_integers(form_of(packing), high, padded, group, packed, sums++, sums_stride);
        packed += padded * WIDTH_OF(form_of(packing));
    }
    put_integers(form_of(packing), values, padded, group, packed, sums, sums_stride);
}

static void pack_integer_panel(Packing packing, const Matrix *matrix, int64_t column, int columns, int64_t k, int count,
                               void *memory)
{
    IntegerPanel *panel = memory;
#define CALL(form) fetch_panel(matrix, column, columns, k, count, form, panel->staging, panel->weights)
    FOR_FORM(packing, CALL);
#undef CALL
    int blocks = round_up(count, BLOCK) / BLOCK;
    if (form_of(packing) == CROSSED)
        for (int strip = 0; strip < STRIPS; strip++)
            sum_column_terms(panel->weights + strip * blocks * BLOCK_QUADS * TILE_VECTORS, blocks, panel->terms[strip]);
}

INLINE vi preshift(vi sums, const int32_t *shifts)
{
    vi by = load(shifts);
    return choose(by == 0, sums, maximum(minimum(sums >> (by & 31), splat(INT16_MAX)), splat(INT16_MIN)));
}

INLINE vf add_split_group(vf state, vi sums, const Fold *fold, int column)
{
    if (fold->shifts)
        sums = preshift(sums, fold->shifts + column);
    vf term = to_float(sums) * (vf)load(fold->scales + column);
    term = bounded(term, fold->saturate ? bits_of(65504) : EXPONENT, 0);
    return round_to_float16(state + round_to_float16(term));
}

INLINE void multiply_integers(Form form, const int rows, const char *packed, ptrdiff_t pitch, const RowSums *row_sums,
                              const vi *weights, const vi (*terms)[CROSSED_VECTORS], int count, ptrdiff_t ahead,
                              const Fold *fold, int column, vi *state)
{
    Sums sums;
    const int bias = weight_bias(form, LARGEST_INT4);
    if (form == CROSSED)
        crossed_tile(rows, packed, pitch, weights, count, ahead, bias, row_sums, terms, sums);
    else
        dot_tile(form, rows, packed, pitch, weights, count, ahead, bias, &row_sums->sum,
                 sizeof *row_sums / sizeof(int32_t), sums);

#define STATE state[r * PANEL_VECTORS + v]
#define COLUMN (column + v * LANES)
    const Fold how = *fold;
    if (how.kind == FOLD_ADD && how.first) {
        FOR_STATE(rows, r, v) STATE = sums[r][v];
    } else if (how.kind == FOLD_ADD) {
        FOR_STATE(rows, r, v) STATE = wrapping_add(STATE, sums[r][v]);
    } else if (how.kind == FOLD_BLOCK) {
        FOR_STATE(rows, r, v) STATE = (vi)((vf)STATE + to_float(sums[r][v]) * fold->row_scales[r]);
    } else if (how.kind == FOLD_OFFSET) {
        FOR_STATE(rows, r, v) {
            vf centred = to_float(sums[r][v]) - (float)row_sums[r].sum * (vf)load(how.offsets + COLUMN);
            STATE = (vi)((vf)STATE + centred * (vf)load(how.scales + COLUMN));
        }
    } else if (how.moderate) {
        FOR_STATE(rows, r, v) {
            vf term = to_float(sums[r][v]) * (vf)load(how.scales + COLUMN);
            STATE = (vi)round_to_float16((vf)STATE + round_to_float16(term));
        }
    } else {
        FOR_STATE(rows, r, v) STATE = (vi)add_split_group((vf)STATE, sums[r][v], &how, COLUMN);
    }
#undef STATE
#undef COLUMN
}

INLINE void multiply_strips(Form form, const char *packed, int padded, const RowSums *sums, int rows,
                            const IntegerPanel *panel, int columns, int from, int count, const Fold *fold, vi *state)
{
    /* The next tile's rows follow. Each part of a chunk fetches its share of them; `| 1` shows that this isn't 0. */
    const ptrdiff_t width = WIDTH_OF(form), ahead = (HEIGHT_OF(form) * (padded + from) - from) * width | 1;
    for (int strip = 0; strip * STRIP < columns; strip++) {
        const vi *weights = panel->weights + (strip * padded + from) * width / 4 * TILE_VECTORS;
#define CALL(height)                                                                             \
    if (height <= HEIGHT_OF(form))                                                               \
        multiply_integers(form, height, packed + from * width, padded * width, sums, weights,    \
                          panel->terms[strip] + from / BLOCK, count, ahead, fold, strip * STRIP, \
                          state + strip * TILE_VECTORS)
        FOR_TILE_HEIGHT(rows, CALL)
#undef CALL
    }
}

/* Multiply up to a tile of packed rows of `padded` elements by a panel, over `count` of k starting at `from`,
   and fold the sums into `state`. `sums` holds each row's own sums over that range. */
static void integer_tile(Packing packing, const char *packed, int padded, const RowSums *sums, int rows,
                         const void *panel, int columns, int from, int count, const Fold *fold, void *state)
{
#define CALL(form) multiply_strips(form, packed, padded, sums, rows, panel, columns, from, count, fold, state)
    FOR_FORM(packing, CALL);
#undef CALL
}

/* FOLD_SPLIT, for a group's sums that FOLD_ADD has gathered. */
static void fold_split(const int32_t *sums, int rows, const Fold *fold, float *state)
{
    for (int at = 0; at < rows * PANEL; at += LANES) {
        vf total = (vf)load(state + at);
        if (fold->wide)
            total += round_to_float16(to_float(load(sums + at))) * (vf)load(fold->scales + at % PANEL);
        else
            total = add_split_group(total, load(sums + at), fold, at % PANEL);
        store(state + at, (vi)total);
    }
}

/* tile[r] = 16 * state[2r] + state[2r + 1]. The two may begin at the same address. */
static void join_halves(const float *state, int rows, float *tile)
{
    for (int r = 0; r < rows; r++)
        for (int at = 0; at < PANEL; at += LANES) {
            const float *high = state + 2 * r * PANEL + at;
            store(tile + r * PANEL + at, (vi)(16 * (vf)load(high) + (vf)load(high + PANEL)));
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
