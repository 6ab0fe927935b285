/* The chip's activations, one rounding at a time. Written lane by lane for the compiler to vectorise. */

/* a * b + c, fused where that is fast. 1 + exp(u) comes out the same either way, for every float32 u. */
#ifdef __FP_FAST_FMA
#define POLYNOMIAL_STEP(a, b, c) __builtin_fma(a, b, c)
#else
#define POLYNOMIAL_STEP(a, b, c) ((a) * (b) + (c))
#endif

/* exp(u) to a relative error below 2^-49, for |u| <= 100. */
INLINE double exponential(double u)
{
    const double to_integer = 0x1.8p52, ln2_high = 0x1.62E42FEEp-1, ln2_low = 0x1.A39EF35793C76p-33;
    double shifted = POLYNOMIAL_STEP(u, 0x1.71547652B82FEp0, to_integer), power = shifted - to_integer;
    double rest = POLYNOMIAL_STEP(power, -ln2_low, POLYNOMIAL_STEP(power, -ln2_high, u));

    /* Taylor's series, two terms at a time, which halves the chain of dependent steps. */
    static const double coefficients[] = {
        1.0 / 39916800, 1.0 / 3628800, 1.0 / 362880, 1.0 / 40320, 1.0 / 5040, 1.0 / 720,
        1.0 / 120,      1.0 / 24,      1.0 / 6,      1.0 / 2,     1,          1};
    double square = rest * rest, series = 1.0 / 479001600;
    UNROLLED for (int i = 0; i < 12; i += 2)
        series = POLYNOMIAL_STEP(series, square, POLYNOMIAL_STEP(coefficients[i], rest, coefficients[i + 1]));

    uint64_t bits;
    double scale;
    memcpy(&bits, &shifted, 8);
    bits = (bits + 1023) << 52;
    memcpy(&scale, &bits, 8);
    return series * scale;
}

INLINE float flush_subnormal(float value)
{
    int32_t bits = bits_of(value);
    return float_of(bits & EXPONENT ? bits : bits & ~MAGNITUDE);
}

/* Divide one row of values, or 1 for the sigmoid, by 1 + exp(exponents). Several short loops overlap better in the
   CPU than one long one. */
INLINE void divide_by_one_plus_exp(float *restrict values, const float *restrict exponents, int is_sigmoid)
{
    double wide[PANEL];
    /* Past 100 the exponential is infinite, or too small to change the sum. */
    for (int i = 0; i < PANEL; i++) {
        int32_t bits = bits_of(exponents[i]);
        wide[i] = float_of(least(bits & MAGNITUDE, bits_of(100)) | (bits & ~MAGNITUDE));
    }
    for (int i = 0; i < PANEL; i++)
        wide[i] = exponential(wide[i]);
    for (int i = 0; i < PANEL; i++) {
        float quotient = (is_sigmoid ? 1 : flush_subnormal(values[i])) / (1 + (float)wide[i]);
        int32_t nan = -((bits_of(exponents[i]) & MAGNITUDE) > EXPONENT) & QUIET_NAN;
        values[i] = float_of(bits_of(flush_subnormal(quotient)) | nan);
    }
}

/* Round each value to float16 or bfloat16. */
INLINE void round_values(float *values, int count, Encoding type)
{
    for (int at = 0; at < count; at += LANES) {
        vf value = bounded((vf)load(values + at), EXPONENT, QUIET_NAN);
        store(values + at, type == FLOAT16 ? (vi)round_to_float16(value) : round_to_bfloat16((vi)value));
    }
}

/* Replace each value by its GELU, rounded to bfloat16. `count` is a multiple of PANEL. */
static void gelu(float *values, int count)
{
    const float linear = float_of(0x41B2E930), outer = float_of((int32_t)0xBD922279);
    for (float *row = values; row < values + count; row += PANEL) {
        float exponents[PANEL];
        /* The chip fuses this multiply-add. Going through float64 changes no bfloat16 result. */
        for (int i = 0; i < PANEL; i++)
            exponents[i] = (float)((double)linear * row[i] + (double)(row[i] * row[i] * row[i])) * outer;
        divide_by_one_plus_exp(row, exponents, 0);
    }
    round_values(values, count, BFLOAT16);
}
