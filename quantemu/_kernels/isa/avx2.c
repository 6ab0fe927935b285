/* AVX2 with FMA and F16C. `maddubs` saturates, so integers are widened to 16 bits. See portable.c for meanings. */
#include <immintrin.h>

#define PATH avx2
#define LANES 8
#define TILE_VECTORS 2
#define BYTE_DOT 0
#include "../micro/vector.h"
#include "x86.h"

#define AS(value) ((__m256i)(value))

INLINE vi dot_pairs(vi sums, vi a, vi b)
{
    sums = (vi)_mm256_add_epi32(AS(sums), _mm256_madd_epi16(AS(a), AS(b)));
    __asm__("" : "+x"(sums)); /* or the compiler regroups the additions and runs out of registers */
    return sums;
}

INLINE vf multiply_add(vf sums, vf a, vf b) { return _mm256_fmadd_ps(a, b, sums); }
INLINE vi maximum(vi a, vi b) { return (vi)_mm256_max_epi32(AS(a), AS(b)); }
INLINE vi minimum(vi a, vi b) { return (vi)_mm256_min_epi32(AS(a), AS(b)); }
INLINE vi16 maximum16(vi16 a, vi16 b) { return (vi16)_mm256_max_epi16(AS(a), AS(b)); }
INLINE vf larger_magnitude(vf magnitude, vf value) { return (vf)maximum((vi)magnitude, (vi)value & MAGNITUDE); }
INLINE int any_bits(vi value) { return !_mm256_testz_si256(AS(value), AS(value)); }
INLINE int32_t fold_maximum(vi value) { return fold_maximum256(AS(value)); }
INLINE int32_t fold_byte_maxima(vi value) { return fold_byte_maxima256(AS(value)); }

INLINE vu16 look_up(const uint16_t *table, vu16 codes)
{
    vu low = (vu)_mm256_i32gather_epi32((const int *)table, AS((vu)codes & 0xFFFF), 2);
    vu high = (vu)_mm256_i32gather_epi32((const int *)table, AS((vu)codes >> 16), 2);
    return (vu16)_mm256_blend_epi16(AS(low), AS(high << 16), 0xAA);
}

INLINE void transpose_quads(const uint8_t *from, ptrdiff_t stride, vi quads[4])
{
    __m256i lines[4];
    UNROLLED for (int i = 0; i < 4; i++)
        lines[i] = load_pair(from + i * stride, from + (i + 4) * stride);
    TRANSPOSE_IN_LANES(_mm256, __m256i, lines, quads);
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

INLINE __m128i narrow16(vi value)
{
    return _mm_packus_epi32(_mm256_castsi256_si128(AS(value)), _mm256_extracti128_si256(AS(value), 1));
}

INLINE vi load16(const void *from) { return (vi)_mm256_cvtepu16_epi32(load128(from)); }
INLINE void store16(void *to, vi value) { _mm_storeu_si128(to, narrow16(value)); }

INLINE void store8(void *to, vi value)
{
    __m128i bytes = _mm_packus_epi16(narrow16(value), narrow16(value));
    memcpy(to, &bytes, LANES);
}

INLINE vf load_float16(const void *from) { return _mm256_cvtph_ps(load128(from)); }
INLINE void store_float16(void *to, vf value) { _mm_storeu_si128(to, _mm256_cvtps_ph(value, 0)); }
INLINE vf round_to_float16(vf value) { return _mm256_cvtph_ps(_mm256_cvtps_ph(value, 0)); }

#include "../micro/table.h"
