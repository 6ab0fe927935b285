/* The primitives that the avx2 and avxvnni paths share: all but the dot products. See portable.c for meanings. */
#include <immintrin.h>

#define LANES 8
#define TILE_VECTORS 2
#define REGISTER_CLASS "x"
#define WEIGHT_BIAS 128
#include "../micro/vector.h"
#include "x86.h"

#define AS(value) ((__m256i)(value))

INLINE vf multiply_add(vf sums, vf a, vf b) { return _mm256_fmadd_ps(a, b, sums); }
INLINE vi maximum(vi a, vi b) { return (vi)_mm256_max_epi32(AS(a), AS(b)); }
INLINE vi minimum(vi a, vi b) { return (vi)_mm256_min_epi32(AS(a), AS(b)); }
INLINE vi minimum_unsigned(vi a, vi b) { return (vi)_mm256_min_epu32(AS(a), AS(b)); }
INLINE vi maximum8(vi a, vi b) { return (vi)_mm256_max_epu8(AS(a), AS(b)); }
INLINE vi minimum8(vi a, vi b) { return (vi)_mm256_min_epu8(AS(a), AS(b)); }
INLINE vi excess8(vi a, vi b) { return (vi)_mm256_subs_epu8(AS(a), AS(b)); }
INLINE vi with_signs(vi bytes, vi signs) { return (vi)_mm256_sign_epi8(AS(bytes), AS(signs)); }
INLINE vf larger_magnitude(vf magnitude, vf value) { return (vf)maximum((vi)magnitude, (vi)value & MAGNITUDE); }
INLINE int any_bits(vi value) { return !_mm256_testz_si256(AS(value), AS(value)); }
INLINE int32_t reduce_add(vi value) { return reduce_add256(AS(value)); }
INLINE int32_t reduce_max(vi value) { return reduce_max256(AS(value)); }

INLINE vi look_up_nibbles(const void *table, vi codes)
{
    return (vi)_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(load128(table)), AS(codes));
}

/* There is no such shift, so multiply by 2^15 >> count, whose two bytes come from one table. */
INLINE vi shift_right16(vu16 values, vi counts, int byte)
{
    static const uint8_t powers[16] = {0, 0, 0, 0, 0, 0, 0, 0, 128, 64, 32, 16, 8, 4, 2, 1};
    const vi twice = (vi){0, 4, 8, 12, 0, 4, 8, 12} * 0x01010101 + 0x02020000 + byte * 0x01010101;
    vi index = (vi)_mm256_shuffle_epi8(AS(counts), AS(twice)) ^ 0x08000800;
    return (vi)_mm256_mulhrs_epi16(AS(values), AS(look_up_nibbles(powers, index)));
}

INLINE void widen_and_shift(vi bytes, vi counts, vi *even, vi *odd)
{
    *even = shift_right16((vu16)bytes << 8, counts, 0);
    *odd = shift_right16((vu16)bytes & 0xFF00, counts, 1);
}

INLINE void store_byte_maxima(int8_t *to, const vi quads[8])
{
    __m256i a = MAXIMA_IN_LANES(_mm256, __m256i, quads), b = MAXIMA_IN_LANES(_mm256, __m256i, quads + 4);
    store(to, (vi)_mm256_max_epi8(_mm256_permute2x128_si256(a, b, 0x21), _mm256_blend_epi32(a, b, 0xF0)));
}

/* Gathers are slow. A shuffle gives 0 for a negative index, so a code collects the changes up to its own sixteen. */
INLINE void look_up_magnitudes(const CodeTable *table, vi codes, vu16 *even, vu16 *odd)
{
    vu8 index = (vu8)codes & 127;
    vi low = {0}, high = {0};
    UNROLLED for (int first = 0; first < 128; first += 16, index -= 16) {
        low ^= look_up_nibbles(table->byte_changes[0] + first, (vi)index);
        high ^= look_up_nibbles(table->byte_changes[1] + first, (vi)index);
    }
    *even = ((vu16)low & 0xFF) | (vu16)high << 8;
    *odd = (vu16)low >> 8 | ((vu16)high & 0xFF00);
}

INLINE void transpose_quads(const uint8_t *from, ptrdiff_t stride, vi quads[4])
{
    __m256i lines[4];
    UNROLLED for (int i = 0; i < 4; i++)
        lines[i] = load_pair(from + i * stride, from + (i + 4) * stride);
    TRANSPOSE_IN_LANES(_mm256, __m256i, lines, quads);
}

INLINE vi load_runs(const uint8_t *from, ptrdiff_t gap) { return load(from); }
INLINE vi load_twice(const uint8_t *from) { return (vi)_mm256_broadcastsi128_si256(load128(from)); }
INLINE vi add_across(const vi four[4]) { return (vi)ADD_ACROSS(_mm256, __m256i, four); }

INLINE void interleave_rows(const vi rows[4], vi quads[4])
{
    INTERLEAVE_IN_LANES(_mm256, __m256i, ((const __m256i *)rows), quads);
}

INLINE void interleave_quads(const uint8_t *from, ptrdiff_t stride, ptrdiff_t gap, vi quads[4])
{
    const vi order = {0, 2, 4, 6, 1, 3, 5, 7};
    __m256i rows[4];
    (void)gap;
    UNROLLED for (int i = 0; i < 4; i++)
        rows[i] = _mm256_permutevar8x32_epi32(load256(from + i * stride), AS(order));
    INTERLEAVE_IN_LANES(_mm256, __m256i, rows, quads);
}

INLINE vu16 load8(const uint8_t *from) { return (vu16)_mm256_cvtepu8_epi16(load128(from)); }
INLINE vi16 load8_signed(const uint8_t *from) { return (vi16)_mm256_cvtepi8_epi16(load128(from)); }
INLINE vi load16(const void *from) { return (vi)_mm256_cvtepu16_epi32(load128(from)); }
INLINE vi narrow_to_halves(vi a, vi b) { return (vi)_mm256_permute4x64_epi64(_mm256_packus_epi32(AS(a), AS(b)), 0xD8); }

INLINE vi narrow_to_bytes(const vi four[4])
{
    const vi order = {0, 4, 1, 5, 2, 6, 3, 7};
    return (vi)_mm256_permutevar8x32_epi32(PACK_IN_LANES(_mm256, __m256i, four), AS(order));
}

INLINE vf load_float16(const void *from) { return _mm256_cvtph_ps(load128(from)); }
INLINE void store_float16(void *to, vf value) { _mm_storeu_si128(to, _mm256_cvtps_ph(value, 0)); }
INLINE vf round_to_float16(vf value) { return _mm256_cvtph_ps(_mm256_cvtps_ph(value, 0)); }
