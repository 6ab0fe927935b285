/* From float32 to every stored type. */

/* Clamp the magnitude to the float with bits `limit`, and replace NaN by `nan`. */
INLINE vf bounded(vf value, int32_t limit, int32_t nan)
{
    vi magnitude = (vi)value & MAGNITUDE;
    return (vf)choose(magnitude > EXPONENT, splat(nan), minimum(magnitude, splat(limit)) | sign_of((vi)value));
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
    vi bits = (vi)bounded(value, bits_of(format->largest), 0);
    vi magnitude = bits & MAGNITUDE, binade = maximum(bits & EXPONENT, splat(smallest_normal)), steps;
    if (rounding == NEAREST_EVEN) {
        /* A float whose last bit is the format's step in this binade rounds, and counts the steps, in one addition. */
        vi offset = binade + ((23 - fraction_bits) << 23);
        steps = (vi)((vf)magnitude + (vf)offset) - offset;
    } else {
        vf per_step = (vf)((254 << 23) - binade + (fraction_bits << 23));
        steps = round_magnitude((vf)magnitude * per_step, bits >> 31, rounding);
    }
    return (steps + ((binade - smallest_normal) >> (23 - fraction_bits))) | (vi)((vu)sign_of(bits) >> (32 - format->bits));
}

INLINE vi encode_by_table(vf value, const uint8_t *table)
{
    vu index = (vu)bounded(value, EXPONENT, 0) >> 19;
    vi codes;
    UNROLLED for (int i = 0; i < LANES; i++)
        codes[i] = table[index[i]];
    return codes;
}

INLINE vi requantize(vf value, const int32_t *offsets, const int32_t *is_signed)
{
    vi lowest = (load(is_signed) != 0) & -128;
    vi shifted = wrapping_add(round_to_integer(value, -256, 255, NEAREST_EVEN), load(offsets));
    return maximum(minimum(shifted, lowest + 255), lowest);
}

/* Encode one row of a tile as elements of max(bits, 8) bits. */
INLINE void encode_row(const Store *format, const float *row, char *to)
{
#define EACH_VECTOR(statement)                       \
    for (int at = 0; at < PANEL; at += LANES) {      \
        vf value = (vf)load(row + at);               \
        statement;                                   \
    }                                                \
    break
#define BOUNDED(largest) bounded(value, format->saturate ? (largest) : EXPONENT, format->nan_to_zero ? 0 : QUIET_NAN)
#define ROUNDED_INTEGER round_to_integer(value, format->lowest, format->largest, format->rounding)
    switch (format->encoding) {
    case RAW: EACH_VECTOR(store(to + 4 * at, (vi)value));
    case FLOAT32: EACH_VECTOR(store(to + 4 * at, (vi)BOUNDED(EXPONENT - 1)));
    case FLOAT16: EACH_VECTOR(store_float16(to + 2 * at, BOUNDED(bits_of(65504))));
    case BFLOAT16: EACH_VECTOR(store16(to + 2 * at, (vi)((vu)round_to_bfloat16((vi)BOUNDED(0x7F7F0000)) >> 16)));
    case SMALL_FLOAT: EACH_VECTOR(store8(to + at, encode_small_float(value, format, format->rounding)));
    case BY_TABLE: EACH_VECTOR(store8(to + at, encode_by_table(value, format->table)));
    case REQUANTIZED: EACH_VECTOR(store8(to + at, requantize(value, format->offsets + at, format->is_signed + at) & 0xFF));
    case INTEGER:
        if (format->bits == 32) {
            EACH_VECTOR(store(to + 4 * at, ROUNDED_INTEGER));
        }
        EACH_VECTOR(store8(to + at, ROUNDED_INTEGER & 0xFF));
    }
#undef EACH_VECTOR
#undef BOUNDED
#undef ROUNDED_INTEGER
}

static void store_tile(const Store *given, const float *tile, int rows, int columns, char *out, ptrdiff_t row_stride)
{
    const Store format = *given; /* a copy that the stores below cannot alias */
    int direct = columns == PANEL && format.bits > 4;
    char staging[4 * PANEL];
    uint8_t nibbles[PANEL / 2];
    for (int r = 0; r < rows; r++) {
        char *to = out + r * row_stride;
        encode_row(&format, tile + r * PANEL, direct ? to : staging);
        if (format.bits == 4) {
            for (int i = 0; i < PANEL / 2; i++)
                nibbles[i] = (uint8_t)((staging[2 * i] & 15) | (staging[2 * i + 1] & 15) << 4);
            memcpy(to, nibbles, (size_t)columns / 2);
        } else if (!direct) {
            memcpy(to, staging, (size_t)(columns * format.bits / 8));
        }
    }
}
