/* The chip's activations, one rounding at a time. Written lane by lane for the compiler to vectorise. */

/* exp(u) to a relative error below 2^-49, for |u| <= 100. */
INLINE double exponential(double u)
{
    const double to_integer = 0x1.8p52, ln2_high = 0x1.62E42FEEp-1, ln2_low = 0x1.A39EF35793C76p-33;
    double shifted = u * 0x1.71547652B82FEp0 + to_integer, power = shifted - to_integer;
    double rest = u - power * ln2_high - power * ln2_low;

    static const double inverse_factorials[] = {
        1.0 / 479001600, 1.0 / 39916800, 1.0 / 3628800, 1.0 / 362880, 1.0 / 40320, 1.0 / 5040, 1.0 / 720,
        1.0 / 120,       1.0 / 24,       1.0 / 6,       1.0 / 2,      1,           1};
    double series = inverse_factorials[0];
    UNROLLED for (int i = 1; i < 13; i++)
        series = series * rest + inverse_factorials[i];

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

/* 1 + exp(u). Past 100 the exponential is infinite, or too small to change the sum. A NaN counts as infinite. */
INLINE float one_plus_exp(float u)
{
    return 1 + (float)exponential(float_of(least(bits_of(u) & MAGNITUDE, bits_of(100)) | (bits_of(u) & ~MAGNITUDE)));
}

/* One row of SiLU, where the dividends are the values themselves, or of the sigmoid, where they are 1. */
INLINE void divide_by_one_plus_exp(float *restrict values, const float *restrict exponents, int is_sigmoid)
{
    for (int i = 0; i < PANEL; i++) {
        float quotient = (is_sigmoid ? 1 : flush_subnormal(values[i])) / one_plus_exp(exponents[i]);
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
    for (int i = 0; i < count; i++) {
        float c = values[i];
        /* The chip fuses this multiply-add. Going through float64 changes no bfloat16 result. */
        float u = (float)((double)linear * c + (double)(c * c * c)) * outer;
        values[i] = flush_subnormal(flush_subnormal(c) / one_plus_exp(u));
    }
    round_values(values, count, BFLOAT16);
}
