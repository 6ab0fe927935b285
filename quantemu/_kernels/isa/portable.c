/* The code path for any CPU. It also defines, in plain C, what each primitive of the other paths means. */
#define PATH portable
#define LANES 4
#define TILE_VECTORS 2
#include "../micro/vector.h"

#define EACH_LANE(i) UNROLLED for (int i = 0; i < LANES; i++)

/* sums + the dot products of each lane's two int16. */
INLINE vi dot_pairs(vi sums, vi a, vi b)
{
    vi low = ((vi)((vu)a << 16) >> 16) * ((vi)((vu)b << 16) >> 16);
    return wrapping_add(sums, wrapping_add(low, (a >> 16) * (b >> 16)));
}

/* Only ever given products that are exact, so fusing changes nothing. */
INLINE vf multiply_add(vf sums, vf a, vf b) { return sums + a * b; }

INLINE vi maximum(vi a, vi b) { return choose(a > b, a, b); }
INLINE vi minimum(vi a, vi b) { return choose(a < b, a, b); }
INLINE vi minimum_unsigned(vi a, vi b) { return choose((vu)a < (vu)b, a, b); }

/* Of unsigned bytes. The excess is a - b, or 0 if that is negative. */
INLINE vi maximum8(vi a, vi b) { return choose((vi)((vu8)a > (vu8)b), a, b); }
INLINE vi minimum8(vi a, vi b) { return choose((vi)((vu8)a < (vu8)b), a, b); }
INLINE vi excess8(vi a, vi b) { return (vi)((vu8)maximum8(a, b) - (vu8)b); }

/* Each byte, negated if that of `signs` is negative. Where that one is 0, so is the byte. */
INLINE vi with_signs(vi bytes, vi signs) { return choose((vi)((vi8)signs < 0), (vi)-(vu8)bytes, bytes); }

/* The even and the odd signed bytes as int16, times 256 and shifted right by counts from 1 to 31; zero also by 0.
   Where set bits are shifted out, the result may be anything. */
INLINE void widen_and_shift(vi bytes, vi counts, vi *even, vi *odd)
{
    *even = (vi)((vi16)((vu16)bytes << 8) >> ((vi16)counts & 15));
    *odd = (vi)((vi16)((vu16)bytes & 0xFF00) >> ((vi16)counts >> 8 & 15));
}

/* The larger of a magnitude and |value|. Neither is NaN. */
INLINE vf larger_magnitude(vf magnitude, vf value) { return (vf)maximum((vi)magnitude, (vi)value & MAGNITUDE); }

INLINE int any_bits(vi value) { return (value[0] | value[1] | value[2] | value[3]) != 0; }

INLINE int32_t reduce_max(vi value) { return most(most(value[0], value[1]), most(value[2], value[3])); }

INLINE int32_t reduce_add(vi value)
{
    return (int32_t)(((vu)value)[0] + ((vu)value)[1] + ((vu)value)[2] + ((vu)value)[3]);
}

/* to[4q + i] is the largest, over all lanes, of signed byte i of quads[q]. */
INLINE void store_byte_maxima(int8_t to[BLOCK], const vi quads[8])
{
    for (int k = 0; k < BLOCK; k++) {
        vi8 bytes = (vi8)quads[k / 4];
        to[k] = (int8_t)most(most(bytes[k % 4], bytes[k % 4 + 4]), most(bytes[k % 4 + 8], bytes[k % 4 + 12]));
    }
}

/* A bit for each place in a block where a[i] > b[i]. */
INLINE uint32_t greater_bytes(const int8_t *a, const int8_t *b)
{
    uint32_t bits = 0;
    UNROLLED for (int at = 0; at < BLOCK; at += VECTOR_BYTES) {
        vu64 flags = (vu64)((vi8)load(a + at) > (vi8)load(b + at)) & 0x8040201008040201;
        bits |= (uint32_t)(flags[0] * 0x0101010101010101 >> 56 | flags[1] * 0x0101010101010101 >> 56 << 8) << at;
    }
    return bits;
}

/* table[code] for bytes below 16, and 0 for those from 128 on. */
INLINE vi look_up_nibbles(const int8_t table[16], vi codes)
{
    vu8 result;
    UNROLLED for (int i = 0; i < VECTOR_BYTES; i++)
        result[i] = (uint8_t)table[((vu8)codes)[i] & 15];
    return (vi)result & (vi)((vi8)codes >= 0);
}

/* table->tagged[code % 128], for the even bytes and for the odd. */
INLINE void look_up_magnitudes(const CodeTable *table, vi codes, vu16 *even, vu16 *odd)
{
    UNROLLED for (int i = 0; i < 2 * LANES; i++) {
        (*even)[i] = table->tagged[((vu8)codes)[2 * i] % 128];
        (*odd)[i] = table->tagged[((vu8)codes)[2 * i + 1] % 128];
    }
}

/* Read 16 bytes from each of LANES lines; lane i of quads[q] is bytes 4q to 4q + 3 of line i. */
INLINE void transpose_quads(const uint8_t *from, ptrdiff_t stride, vi quads[4])
{
    UNROLLED for (int q = 0; q < 4; q++)
        quads[q] = (vi){load_word(from + 4 * q), load_word(from + stride + 4 * q),
                        load_word(from + 2 * stride + 4 * q), load_word(from + 3 * stride + 4 * q)};
}

/* Read a vector whose bytes from 32 on, if it has any, start `gap` bytes after the first. */
INLINE vi load_runs(const uint8_t *from, ptrdiff_t gap) { return load(from); }

/* Read half a vector into both halves. */
INLINE vi load_twice(const uint8_t *from)
{
    return (vi){load_word(from), load_word(from + 4), load_word(from), load_word(from + 4)};
}

/* In each 16 bytes of a vector, lane i is the sum of the lanes that four[i] has there. */
INLINE vi add_across(const vi four[4])
{
    return (vi){reduce_add(four[0]), reduce_add(four[1]), reduce_add(four[2]), reduce_add(four[3])};
}

/* In each 16 bytes of a vector, lane i of quads[v] is byte 4v + i of each of the four rows. */
INLINE void interleave_rows(const vi rows[4], vi quads[4])
{
    uint8_t bytes[4 * VECTOR_BYTES];
    for (int column = 0; column < VECTOR_BYTES; column++)
        UNROLLED for (int row = 0; row < 4; row++)
            bytes[4 * column + row] = ((const uint8_t *)(rows + row))[column];
    memcpy(quads, bytes, sizeof bytes);
}

/* Read four rows with load_runs; lane i of quads[v] is the four bytes of column v * LANES + i. */
INLINE void interleave_quads(const uint8_t *from, ptrdiff_t stride, ptrdiff_t gap, vi quads[4])
{
    interleave_rows((vi[]){load(from), load(from + stride), load(from + 2 * stride), load(from + 3 * stride)}, quads);
}

/* Widen a vector's worth of uint8, or of uint16. */
INLINE vu16 load8(const uint8_t *from)
{
    return (vu16){from[0], from[1], from[2], from[3], from[4], from[5], from[6], from[7]};
}

/* The same for int8. A path with BYTE_DOT doesn't need it. */
INLINE vi16 load8_signed(const uint8_t *from) { return (vi16)(load8(from) << 8) >> 8; }

INLINE vi load16(const void *from)
{
    uint16_t narrow[LANES];
    memcpy(narrow, from, sizeof narrow);
    return (vi){narrow[0], narrow[1], narrow[2], narrow[3]};
}

/* Join vectors whose lanes fit uint16, or uint8. */
INLINE vi narrow_to_halves(vi a, vi b)
{
    vu16 halves;
    EACH_LANE(i) halves[i] = (uint16_t)a[i], halves[LANES + i] = (uint16_t)b[i];
    return (vi)halves;
}

INLINE vi narrow_to_bytes(const vi four[4])
{
    vu8 bytes;
    UNROLLED for (int i = 0; i < VECTOR_BYTES; i++)
        bytes[i] = (uint8_t)four[i / LANES][i % LANES];
    return (vi)bytes;
}

INLINE vf load_float16(const void *from)
{
    vi half = load16(from), magnitude = half & 0x7FFF;
    vi bits = (magnitude << 13) + (112 << 23);
    bits = choose(magnitude < 0x400, (vi)(to_float(magnitude) * 0x1p-24f), bits);
    bits = choose(magnitude >= 0x7C00, bits | EXPONENT, bits);
    return (vf)(bits | sign_of((vi)((vu)half << 16)));
}

INLINE void store_float16(void *to, vf value)
{
    vi magnitude = (vi)value & MAGNITUDE;
    vi bounded = minimum(magnitude, splat(bits_of(65536)));
    vi half = (bounded - (112 << 23) + 0xFFF + (bounded >> 13 & 1)) >> 13;
    /* Adding one half leaves a subnormal's rounded code in the last bits. */
    half = choose(bounded < bits_of(0x1p-14f), (vi)((vf)bounded + 0.5f) - bits_of(0.5f), half);
    half = choose(magnitude > EXPONENT, splat(0x7E00), half);
    half = narrow_to_halves(half | ((vi)value >> 16 & 0x8000), half);
    memcpy(to, &half, 2 * LANES);
}

INLINE vf round_to_float16(vf value)
{
    uint16_t halves[LANES];
    store_float16(halves, value);
    return load_float16(halves);
}

#include "../micro/table.h"
