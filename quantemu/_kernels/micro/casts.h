/* From float32 to every stored type. */

/* Clamp the magnitude to the float with bits `limit`, and replace NaN by `nan`. */
INLINE vf bounded(vf value, int32_t limit, int32_t nan)
{
    vi clamped = minimum_unsigned(minimum((vi)value, splat(limit)), splat(limit | ~MAGNITUDE));
    return (vf)choose(value == value, clamped, splat(nan));
}

/* The magnitude of a value once rounded to an integer. It is below 2^31; `negative` is a mask. */
INLINE vi round_magnitude(vf magnitude, vi negative, Rounding rounding)
{
    vi whole = to_integer(magnitude);
    vf rest = magnitude - to_float(whole);
    switch (rounding) {
    case NEAREST_EVEN: return whole - ((vi)rest + (whole & 1) > bits_of(0.5f));
    case NEAREST_AWAY: return whole - (rest >= 0.5f);
    case DOWN: return whole - ((rest > 0) & negative);
    case UP: return whole - ((rest > 0) & ~negative);
    default: return whole;
    }
}

INLINE vi round_to_integer(vf value, float lowest, float largest, Rounding rounding)
{
    if (rounding == NEAREST_EVEN && largest < 0x1p22f) {
        /* Adding 1.5 * 2^23 leaves the rounded integer in the last bits. */
        vi rounded = (vi)(bounded(value, bits_of(0x1p22f), 0) + 0x1.8p23f) - bits_of(0x1.8p23f);
        return maximum(minimum(rounded, splat((int32_t)largest)), splat((int32_t)lowest));
    }
    vf inside = bounded(value, bits_of(0x1p31f) - 1, 0);
    vi negative = (vi)inside >> 31;
    vi rounded = (round_magnitude((vf)((vi)inside & MAGNITUDE), negative, rounding) ^ negative) - negative;
    rounded = choose(value >= largest, splat(largest < 0x1p31f ? (int32_t)largest : INT32_MAX), rounded);
    return choose(value <= lowest, splat((int32_t)lowest), rounded);
}

INLINE vi encode_small_float(vf value, const Store *format, Rounding rounding)
{
    int fraction_bits = format->fraction_bits;
    int32_t smallest_normal = (127 + format->min_exponent) << 23;
    vi bits = (vi)bounded(value, bits_of(format->largest), bits_of(format->nan));
    vi magnitude = bits & MAGNITUDE, binade = maximum(bits & EXPONENT, splat(smallest_normal)), steps;
    if (rounding == NEAREST_EVEN) {
        /* A float whose last bit is the format's step in this binade rounds, and counts the steps, in one addition. */
        vi offset = binade + ((23 - fraction_bits) << 23);
        steps = (vi)((vf)magnitude + (vf)offset) - offset;
    } else {
        vf per_step = (vf)((254 << 23) - binade + (fraction_bits << 23));
        steps = round_magnitude((vf)magnitude * per_step, bits >> 31, rounding);
    }
    vi sign = (vi)((vu)sign_of(bits) >> (32 - format->bits));
    return (steps + ((binade - smallest_normal) >> (23 - fraction_bits))) | sign;
}

/* Gathers are slow, and so is taking a vector apart, so the indices go through memory. */
INLINE void encode_by_table(const float *values, const Store *format, char *to)
{
    uint32_t indices[PANEL];
    UNROLLED for (int at = 0; at < PANEL; at += LANES)
        store(indices + at, (vi)((vu)bounded((vf)load(values + at), EXPONENT, bits_of(format->nan)) >> 19));
    UNROLLED for (int i = 0; i < PANEL; i++)
        ((volatile char *)to)[i] = (char)format->table[((volatile uint32_t *)indices)[i]];
}

INLINE vi requantize(vf value, const int32_t *offsets, const int32_t *is_signed)
{
    vi lowest = (load(is_signed) != 0) & -128;
    vi shifted = wrapping_add(round_to_integer(value, -256, 255, NEAREST_EVEN), load(offsets));
    return maximum(minimum(shifted, lowest + 255), lowest);
}

/* Encode whole rows of a tile as elements of max(bits, 8) bits. */
static void encode_tile(const Store *given, const float *tile, int rows, int pitch, char *out, ptrdiff_t row_stride)
{
    const Store format = *given; /* a copy that the stores below cannot alias */
/* Run a statement on each `count` vectors of each row. VALUE(i) is one of them, and `to` where they go. */
#define EACH(count, width, statement)                                \
    for (int r = 0; r < rows; r++, tile += pitch, out += row_stride) \
        for (int at = 0; at < pitch; at += (count) * LANES) {        \
            char *to = out + (width) * at;                           \
            statement;                                               \
        }                                                            \
    break
#define VALUE(i) (vf)load(tile + at + (i) * LANES)
#define AS_BYTES(code)                                        \
    EACH(4, 1, {                                              \
        vi four[4];                                           \
        UNROLLED for (int i = 0; i < 4; i++)                  \
            four[i] = (code);                                 \
        store(to, narrow_to_bytes(four));                     \
    })
#define BOUNDED(i, limit) bounded(VALUE(i), format.saturate ? (limit) : EXPONENT, format.nan_to_zero ? 0 : QUIET_NAN)
#define AS_BFLOAT16(i) (vi)((vu)round_to_bfloat16((vi)BOUNDED(i, 0x7F7F0000)) >> 16)
#define AS_INTEGER(i, rounding) round_to_integer(VALUE(i), format.lowest, format.largest, rounding)
    switch (format.encoding) {
    case RAW: EACH(1, 4, store(to, (vi)VALUE(0)));
    case FLOAT32: EACH(1, 4, store(to, (vi)BOUNDED(0, EXPONENT - 1)));
    case FLOAT16: EACH(1, 2, store_float16(to, BOUNDED(0, bits_of(65504))));
    case BFLOAT16: EACH(2, 2, store(to, narrow_to_halves(AS_BFLOAT16(0), AS_BFLOAT16(1))));
    case BY_TABLE: EACH(PANEL_VECTORS, 1, encode_by_table(tile + at, &format, to));
    case REQUANTIZED:
        AS_BYTES(requantize(VALUE(i), format.offsets + at + i * LANES, format.is_signed + at + i * LANES) & 0xFF);
    case SMALL_FLOAT:
        if (format.rounding == NEAREST_EVEN) {
            AS_BYTES(encode_small_float(VALUE(i), &format, NEAREST_EVEN));
        }
        AS_BYTES(encode_small_float(VALUE(i), &format, format.rounding));
    case INTEGER:
        if (format.bits == 32) {
            EACH(1, 4, store(to, AS_INTEGER(0, format.rounding)));
        }
        if (format.rounding == NEAREST_EVEN) {
            AS_BYTES(AS_INTEGER(i, NEAREST_EVEN) & 0xFF);
        }
        AS_BYTES(AS_INTEGER(i, format.rounding) & 0xFF);
    }
#undef EACH
#undef VALUE
#undef AS_BYTES
#undef BOUNDED
#undef AS_BFLOAT16
#undef AS_INTEGER
}
