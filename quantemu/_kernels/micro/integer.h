/* Exact integer products, and the ways in which a group's sums join the result.
   `narrow` says that both operands, once split, are int4. A chunk of those cannot overflow 16-bit sums of pairs. */

typedef struct {
    vi weights[MAX_CHUNK / 4 * PANEL_VECTORS];
    uint8_t staging[PANEL * MAX_CHUNK];
} IntegerPanel;

INLINE Form form_of(int narrow) { return narrow ? NARROW_FORM : WIDE_FORM; }

INLINE void put_integers(Form form, const int8_t *restrict values, int padded, int group, char *restrict packed,
                         int32_t *sums, ptrdiff_t sums_stride)
{
    put_row(form, values, padded, packed);
    for (int from = 0; from < padded; from += group, sums += sums_stride) {
        int32_t sum = 0;
        for (int i = from; i < least(from + group, padded); i++)
            sum += values[i];
        *sums = sum;
    }
}

/* Pack one chunk of a row, and write each group's sum `sums_stride` apart. A split row packs as two, hi then lo. */
static void pack_integer_row(int narrow, const Matrix *matrix, int64_t row, int64_t k, int count, int group, int split,
                             char *packed, int32_t *sums, ptrdiff_t sums_stride)
{
    int8_t values[MAX_CHUNK], high[MAX_CHUNK];
    int padded = round_up(count, BLOCK);
    read_line(matrix, row, k, count, (uint8_t *)values);
    if (split) {
        for (int i = 0; i < padded; i++)
            high[i] = (int8_t)(values[i] >> 4);
        for (int i = 0; i < count; i++)
            values[i] = (int8_t)((values[i] & 15) - 8);
        put_integers(form_of(narrow), high, padded, group, packed, sums++, sums_stride);
        packed += padded * WIDTH_OF(form_of(narrow));
    }
    put_integers(form_of(narrow), values, padded, group, packed, sums, sums_stride);
}

static void pack_integer_panel(int narrow, const Matrix *matrix, int64_t column, int columns, int64_t k, int count,
                               void *memory)
{
    IntegerPanel *panel = memory;
    if (form_of(narrow) == WIDE_FORM)
        fetch_panel(matrix, column, columns, k, count, WIDE_FORM, panel->staging, panel->weights);
    else
        fetch_panel(matrix, column, columns, k, count, NARROW_FORM, panel->staging, panel->weights);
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

INLINE void multiply_integers(Form form, const int rows, const char *packed, ptrdiff_t pitch, const int32_t *row_sums,
                              const vi *weights, int count, ptrdiff_t ahead, const Fold *fold, int column, vi *state)
{
    Sums sums;
    dot_tile(form, rows, packed, pitch, weights, count, ahead, weight_bias(form, LARGEST_INT4), row_sums, 1, sums);

#define STATE state[r * PANEL_VECTORS + v]
#define COLUMN (column + v * LANES)
    const Fold how = *fold;
    if (how.kind == FOLD_ADD && how.first) {
        FOR_TILE(rows, r, v) STATE = sums[r][v];
    } else if (how.kind == FOLD_ADD) {
        FOR_TILE(rows, r, v) STATE = wrapping_add(STATE, sums[r][v]);
    } else if (how.kind == FOLD_BLOCK) {
        FOR_TILE(rows, r, v) STATE = (vi)((vf)STATE + to_float(sums[r][v]) * fold->row_scales[r]);
    } else if (how.kind == FOLD_OFFSET) {
        FOR_TILE(rows, r, v) {
            vf centred = to_float(sums[r][v]) - (float)row_sums[r] * (vf)load(how.offsets + COLUMN);
            STATE = (vi)((vf)STATE + centred * (vf)load(how.scales + COLUMN));
        }
    } else if (how.moderate) {
        FOR_TILE(rows, r, v) {
            vf term = to_float(sums[r][v]) * (vf)load(how.scales + COLUMN);
            STATE = (vi)round_to_float16((vf)STATE + round_to_float16(term));
        }
    } else {
        FOR_TILE(rows, r, v) STATE = (vi)add_split_group((vf)STATE, sums[r][v], &how, COLUMN);
    }
#undef STATE
#undef COLUMN
}

INLINE void multiply_strips(Form form, const char *packed, int padded, const int32_t *sums, int rows,
                            const IntegerPanel *panel, int columns, int from, int count, const Fold *fold, vi *state)
{
    /* The next tile's rows follow. Each part of a chunk fetches its share of them; `| 1` shows that this isn't 0. */
    const ptrdiff_t width = WIDTH_OF(form), ahead = (TILE_ROWS * (padded + from) - from) * width | 1;
    for (int strip = 0; strip * STRIP < columns; strip++) {
        const vi *weights = panel->weights + (strip * padded + from) * width / 4 * TILE_VECTORS;
#define CALL(height)                                                                                          \
    multiply_integers(form, height, packed + from * width, padded * width, sums, weights, count, ahead, fold, \
                      strip * STRIP, state + strip * TILE_VECTORS)
        FOR_TILE_HEIGHT(rows, CALL)
#undef CALL
    }
}

/* Multiply up to TILE_ROWS packed rows of `padded` elements by a panel, over `count` of k starting at `from`,
   and fold the sums into `state`. `sums` holds each row's own sum over that range. */
static void integer_tile(int narrow, const char *packed, int padded, const int32_t *sums, int rows, const void *panel,
                         int columns, int from, int count, const Fold *fold, void *state)
{
    if (form_of(narrow) == WIDE_FORM)
        multiply_strips(WIDE_FORM, packed, padded, sums, rows, panel, columns, from, count, fold, state);
    else
        multiply_strips(NARROW_FORM, packed, padded, sums, rows, panel, columns, from, count, fold, state);
}

/* FOLD_SPLIT, for sums that were gathered over several chunks. */
static void fold_split(const int32_t *sums, int rows, const Fold *fold, float *state)
{
    for (int at = 0; at < rows * PANEL; at += LANES)
        store(state + at, (vi)add_split_group((vf)load(state + at), load(sums + at), fold, at % PANEL));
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
