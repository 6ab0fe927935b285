/* Exact int8 products with AVX2's `maddubs`, for rows whose values are mostly small, as a language model's are.

   The weights are unsigned, so at most 255. A run of four steps is summed in 16-bit lanes, each of which meets eight of
   a row's values. Nothing saturates or wraps while the positive ones among those total at most 128, and so do the
   negative. Packing moves the largest values out until that holds, and these outliers are multiplied one by one.

   A packed K block of a row is the values that stay, and then room for each to be an Outlier. */

enum {
    MADDUBS_KC = 256,
    RUN_STEPS = 4,
    LANE_LIMIT = 128,
    MADDUBS_MR = 12,
    FEWEST_MADDUBS_ROWS = 8, /* for fewer, packing the weights doesn't pay */
    SAMPLED_BLOCKS = 8,
    MOST_OUTLIERS = 26 /* in a K block, on average; with more, the int8 kernel is faster */
};

typedef struct {
    uint8_t k;
    int8_t value;
} Outlier;

enum { MADDUBS_WIDTH = 1 + sizeof(Outlier) };

/* Each 16-bit lane's total of unsigned bytes over its run, which is half a vector. */
INLINE __m256i lane_totals(__m256i bytes)
{
    __m256i sums = _mm256_maddubs_epi16(bytes, _mm256_set1_epi8(1));
    sums = _mm256_add_epi16(sums, _mm256_shuffle_epi32(sums, 0x4E));
    return _mm256_add_epi16(sums, _mm256_shuffle_epi32(sums, 0xB1));
}

/* Move values of one sign out of the lane that starts at `first`, until they total `excess` less. */
INLINE Outlier *relieve_lane(int8_t *values, int first, int sign, int excess, Outlier *next)
{
    while (excess > 0) {
        int largest = 0; /* a magnitude, and then a byte for its place */
        UNROLLED for (int i = 0; i < 2 * RUN_STEPS; i++) {
            int k = first + i / 2 * 4 + i % 2;
            largest = most(largest, sign * values[k] * 256 + k);
        }
        *next++ = (Outlier){(uint8_t)largest, values[largest & 255]};
        values[largest & 255] = 0;
        excess -= largest >> 8;
    }
    return next;
}

/* RowSums.term counts the outliers. */
static void pack_maddubs_row(const Matrix *matrix, int64_t row, int64_t k, int count, int group, int split,
                             char *packed, RowSums *sums, ptrdiff_t sums_stride)
{
    int8_t *values = (int8_t *)packed;
    int padded = round_up(count, BLOCK);
    Outlier *outliers = (Outlier *)(packed + padded), *next = outliers;
    read_line(matrix, row, k, count, (uint8_t *)values);
    sums->sum = row_sum(values, padded);
    for (int at = 0; at < padded; at += VECTOR_BYTES) {
        __m256i all = load256(values + at), positive = _mm256_max_epi8(all, _mm256_setzero_si256());
        /* In each run: the two lanes' positive totals, and then their negative ones. */
        vi16 excess = (vi16)_mm256_unpacklo_epi32(lane_totals(positive), lane_totals(_mm256_sub_epi8(positive, all)));
        excess -= (int16_t)LANE_LIMIT;
        for (unsigned over = (unsigned)_mm256_movemask_epi8(AS(excess > 0)) & 0x550055; over; over &= over - 1) {
            int i = __builtin_ctz(over) / 2;
            next = relieve_lane(values, at + i / 8 * 16 + i % 2 * 2, 1 - (i & 2), excess[i], next);
        }
    }
    sums->term = (int32_t)(next - outliers);
}

static void pack_maddubs_panel(const Matrix *matrix, int64_t column, int columns, int64_t k, int count, void *panel)
{
    pack_integer_panel(BYTES, matrix, column, columns, k, count, panel);
}

INLINE vi multiply_bytes(vi weights, vi activations) { return (vi)_mm256_maddubs_epi16(AS(weights), AS(activations)); }

/* Add a row's outliers to its sums, and what undoes WEIGHT_BIAS. */
INLINE void add_outliers(const Outlier *outliers, RowSums row, const vi *weights, int padded, int first, vi *state)
{
    vi sums[PANEL_VECTORS];
    UNROLLED for (int v = 0; v < PANEL_VECTORS; v++)
        sums[v] = wrapping_add(first ? (vi){0} : state[v], splat(-WEIGHT_BIAS * row.sum));
    for (const Outlier *outlier = outliers; outlier != outliers + row.term; outlier++) {
        const vi *step = weights + outlier->k / 4 * TILE_VECTORS;
        vi word = splat((int32_t)((uint32_t)(uint8_t)outlier->value << outlier->k % 4 * 8));
        UNROLLED for (int v = 0; v < PANEL_VECTORS; v++) {
            vi quads = step[v / TILE_VECTORS * padded / 4 * TILE_VECTORS + v % TILE_VECTORS];
            sums[v] = add_sums(NIBBLES, sums[v], multiply_bytes(quads, word));
        }
    }
    UNROLLED for (int v = 0; v < PANEL_VECTORS; v++)
        state[v] = sums[v];
}

/* A run's weights stay in registers while the rows pass, so the 32-bit sums are kept in memory. */
INLINE void add_runs(int rows, const char *packed, int padded, const vi *weights, vi *state)
{
    NOT_UNROLLED for (int k = 0; k < padded; k += 4 * RUN_STEPS, weights += RUN_STEPS * TILE_VECTORS) {
        vi run[RUN_STEPS][TILE_VECTORS];
        FOR_TILE(RUN_STEPS, step, v) {
            run[step][v] = weights[step * TILE_VECTORS + v];
            PIN(run[step][v]);
        }
        NOT_UNROLLED for (int r = 0; r < rows; r++) {
            vi sums[TILE_VECTORS];
            FOR_TILE(RUN_STEPS, step, v) {
                vi word = splat(load_word(packed + r * padded * MADDUBS_WIDTH + k + 4 * step));
                sums[v] = step ? dot_nibbles(sums[v], run[step][v], word) : multiply_bytes(run[step][v], word);
            }
            UNROLLED for (int v = 0; v < TILE_VECTORS; v++)
                state[r * PANEL_VECTORS + v] = wrapping_add(
                    state[r * PANEL_VECTORS + v], (vi)_mm256_madd_epi16(AS(sums[v]), _mm256_set1_epi16(1)));
        }
    }
}

static void maddubs_tile(const char *packed, int padded, const RowSums *sums, int rows, const void *panel, int columns,
                         int from, int count, const Accumulation *how, void *state)
{
    const vi *weights = ((const IntegerPanel *)panel)->weights;
    const ptrdiff_t pitch = padded * MADDUBS_WIDTH;
    for (int r = 0; r < rows; r++) {
        const char *outliers = packed + r * pitch + padded;
        prefetch_at(outliers, MADDUBS_MR * pitch); /* the next tile's rows follow */
        add_outliers((const Outlier *)outliers, sums[r], weights, padded, how->first, (vi *)state + r * PANEL_VECTORS);
    }
    for (int micro_panel = 0; micro_panel * NR < columns; micro_panel++) {
        for (int r = MADDUBS_MR; r < MADDUBS_MR + rows; r++) {
            prefetch_at(packed, r * pitch + micro_panel * CACHE_LINE);
            prefetch_at(state, r * PANEL * 4 + micro_panel * CACHE_LINE);
        }
        add_runs(rows, packed, padded, weights + micro_panel * padded / 4 * TILE_VECTORS,
                 (vi *)state + micro_panel * TILE_VECTORS);
    }
}

static int suits_maddubs(const GemmShape *shape) { return shape->operands == INT8_OPERANDS && shape->is_whole; }

/* Judge by a few K blocks, spread over the rows and over k. */
static int has_few_outliers(const GemmShape *shape)
{
    char packed[MADDUBS_KC * MADDUBS_WIDTH];
    const int count = shape->k < MADDUBS_KC ? (int)shape->k : MADDUBS_KC;
    int allowed = shape->rows < FEWEST_MADDUBS_ROWS ? -1 : SAMPLED_BLOCKS * MOST_OUTLIERS * count / MADDUBS_KC;
    for (int i = 0; i < SAMPLED_BLOCKS && allowed >= 0; i++) {
        RowSums sums;
        pack_maddubs_row(shape->a, shape->first_row + shape->rows * (2 * i + 1) / (2 * SAMPLED_BLOCKS),
                         shape->k / count * i / SAMPLED_BLOCKS * count, count, count, 0, packed, &sums, 0);
        allowed -= sums.term;
    }
    return allowed >= 0;
}

static const GemmKernel int8_maddubs = {
    .name = "int8_maddubs", .applies = suits_maddubs, .pays = has_few_outliers, .mr = MADDUBS_MR, .nr = NR,
    .kc = MADDUBS_KC, .panel_size = sizeof(IntegerPanel),
    .integer = {MADDUBS_WIDTH, pack_maddubs_row, pack_maddubs_panel, maddubs_tile, NULL}};
