/* Each accumulator by its definition, for any values, scales and running sums. The fast kernels leave to it what is
   special or extreme, and the `rounded` accumulator has no other. */

/* A mask of a float32's sign, exponent and first `bits` significant bits; and the last of those bits in 1. */
INLINE int32_t leading_bits(int bits) { return -(1 << (24 - bits)); }
INLINE float last_bit(int bits) { return float_of((128 - bits) << 23); }

/* cut(s, s), where s is the sum of a block's cut products, in lanes whose elements are all finite.
   Needs TRUNCATING_MODE. */
INLINE vf truncated_block_sum(int bits, const float *a_values, const uint8_t *a_codes, const vu16 *b_pairs)
{
    vf products[BLOCK], biggest[4] = {{0}};
    UNROLLED for (int k = 0; k < BLOCK; k++) {
        products[k] = a_values[a_codes[k]] * value_at(b_pairs, k);
        biggest[k % 4] = larger_magnitude(biggest[k % 4], products[k]);
    }
    vi lead = maximum(maximum((vi)biggest[0], (vi)biggest[1]), maximum((vi)biggest[2], (vi)biggest[3])) & EXPONENT;
    /* 2^(bits - 1) / lead. For a lead of 0 this wraps to some finite number, which then multiplies only zeros. */
    vf to_steps = (vf)(((253u + bits) << 23) - (vu)lead);
    vi sum = {0};
    UNROLLED for (int k = 0; k < BLOCK; k++)
        sum = wrapping_add(sum, to_integer(products[k] * to_steps));
    return (vf)((vi)to_float(sum) & leading_bits(bits)) * (vf)lead * last_bit(bits);
}

INLINE vf sequential_block_sum(const float *a_values, const uint8_t *a_codes, const vu16 *b_pairs)
{
    vf sum = {0};
    UNROLLED for (int k = 0; k < BLOCK; k++)
        sum = multiply_add(sum, splat_float(a_values[a_codes[k]]), value_at(b_pairs, k));
    return sum;
}

INLINE uint64_t wide_bits(double value)
{
    uint64_t bits;
    memcpy(&bits, &value, 8);
    return bits;
}

INLINE double wide_of(uint64_t bits)
{
    double value;
    memcpy(&value, &bits, 8);
    return value;
}

INLINE double block_scale(int a_scale, int b_scale)
{
    if (a_scale == NAN_SCALE || b_scale == NAN_SCALE)
        return __builtin_nan("");
    return wide_of((uint64_t)(a_scale + b_scale - 2 * UNIT_SCALE + 1023) << 52);
}

/* The sum to `bits` bits of a float32 and an exact term; needs TRUNCATING_MODE. */
INLINE float add_truncating(int bits, float sum, double term)
{
    double size = __builtin_fabs(term), lead = __builtin_fabs(sum);
    if (!(lead < __builtin_inf() && size < 0x1p128))
        return sum + (size < 0x1p128 ? 0 : (float)(term * __builtin_inf()));
    lead = size > lead ? size : lead;
    double step = wide_of(wide_bits(lead) >> 52 << 52) * last_bit(bits);
    step = step > 0x1p-149 ? step : 0x1p-149;
    double total = ((int32_t)(sum / step) + (int32_t)(term / step)) * step;
    if (__builtin_fabs(total) >= 0x1p128)
        return (float)(total * __builtin_inf());
    return __builtin_fabs(total) < 0x1p-126 ? (float)(total * 0) : float_of(bits_of((float)total) & leading_bits(bits));
}

/* a + b, and in `error` what its rounding lost. */
INLINE double two_sum(double a, double b, double *error)
{
    double sum = a + b, b_part = sum - a;
    *error = (a - (sum - b_part)) + (b - b_part);
    return sum;
}

/* a + b, with the last bit set if it is inexact, so that a later, coarser rounding is still correct. */
INLINE double add_to_odd(double a, double b)
{
    double error, sum = two_sum(a, b, &error);
    uint64_t bits = wide_bits(sum);
    return error == 0 ? sum : wide_of((bits - ((error < 0) != (sum < 0))) | 1);
}

/* The exact sum of a block's products needs 80 bits: add it to a coarse and a fine double. */
INLINE void exact_block_sum(const float *a_values, const uint8_t *a_codes, const vu16 *b_pairs, double *restrict coarse,
                            double *restrict fine)
{
    UNROLLED for (int k = 0; k < BLOCK; k++) {
        vf products = a_values[a_codes[k]] * value_at(b_pairs, k);
        for (int i = 0; i < LANES; i++) {
            double part = (products[i] + 0x1.8p48) - 0x1.8p48;
            coarse[i] += part;
            fine[i] += products[i] - part;
        }
    }
}

INLINE float add_exactly(float sum, double coarse, double fine)
{
    double term_error, total_error, term = two_sum(coarse, fine, &term_error);
    double total = two_sum(sum, term, &total_error);
    return (float)add_to_odd(total, add_to_odd(total_error, term_error));
}

INLINE void add_block(const Cube *cube, const PackedRow *row, int block, const vu16 *b_pairs, vi b_scales,
                      float *state)
{
    const float *a_values = cube->a->values;
    const uint8_t *a_codes = row->codes + block * BLOCK;
    /* Products cannot overflow, so this sum is finite unless an element is not; then it is what IEEE asks for. */
    vf plain = sequential_block_sum(a_values, a_codes, b_pairs);
    vi special = ((vi)plain & EXPONENT) == EXPONENT;

    if (cube->accumulator == TRUNCATING) {
        vf sums = (vf)choose(special, (vi)plain, (vi)truncated_block_sum(cube->bits, a_values, a_codes, b_pairs));
        for (int i = 0; i < LANES; i++)
            state[i] = add_truncating(cube->bits, state[i], sums[i] * block_scale(row->scales[block], b_scales[i]));
        return;
    }
    double coarse[LANES] = {0}, fine[LANES] = {0};
    if (cube->accumulator == ROUNDED)
        exact_block_sum(a_values, a_codes, b_pairs, coarse, fine);
    for (int i = 0; i < LANES; i++) {
        double scale = block_scale(row->scales[block], b_scales[i]), total = state[i] + plain[i] * scale;
        if (cube->accumulator == ROUNDED && __builtin_fabs(total) < __builtin_inf())
            state[i] = add_exactly(state[i], coarse[i] * scale, fine[i] * scale);
        else
            state[i] = (float)total; /* both addends have 24 bits, so rounding twice does no harm */
    }
}

static void fallback_tile(const Cube *cube, const PackedRow *rows, int height, void *memory, int micro_panels,
                          int blocks, float *state)
{
    FloatPanel *panel = memory;
    for (int vector = 0; vector < micro_panels * TILE_VECTORS; vector++)
        for (int block = 0; block < blocks; block++) {
            vu16 pairs[BLOCK_PAIRS];
            decode_values(cube->b, quads_of(panel, blocks, block, vector), pairs);
            for (int r = 0; r < height; r++)
                add_block(cube, rows + r, block, pairs, column_scales(panel, block, vector),
                          state + r * PANEL + vector * LANES);
        }
}

static int is_float(const GemmShape *shape) { return !is_integer(shape); }

FLOAT_KERNEL(float_fallback, MR, .applies = is_float, .floats.tile = fallback_tile);
