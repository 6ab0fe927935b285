/* AVX-512 F, BW, DQ, VL and VNNI. See portable.c for what the primitives mean. */
#ifdef QUANTEMU_SIMDE
#include "simde.h"
#else
#include <immintrin.h>
#define REGISTER_CLASS "v"
#endif

#define PATH avx512
#define LANES 16
#define TILE_VECTORS 4
#define BYTE_DOT
#define WEIGHT_BIAS 128
#include "../micro/vector.h"
#include "x86.h"

#define AS(value) ((__m512i)(value))

/* With these two intrinsics GCC copies every accumulator twice in each round of a loop. */
#ifdef QUANTEMU_SIMDE
#define DOT(name, sums, a, b) sums = (vi)_mm512_##name##_epi32(AS(sums), AS(a), AS(b))
#else
#define DOT(name, sums, a, b) __asm__("vp" #name " %2, %1, %0" : "+v"(sums) : "v"(a), "v"(b))
#endif
#include "vnni.h"

INLINE vf multiply_add(vf sums, vf a, vf b) { return _mm512_fmadd_ps(a, b, sums); }
INLINE vi maximum(vi a, vi b) { return (vi)_mm512_max_epi32(AS(a), AS(b)); }
INLINE vi minimum(vi a, vi b) { return (vi)_mm512_min_epi32(AS(a), AS(b)); }
INLINE vi minimum_unsigned(vi a, vi b) { return (vi)_mm512_min_epu32(AS(a), AS(b)); }
INLINE vi maximum8(vi a, vi b) { return (vi)_mm512_max_epu8(AS(a), AS(b)); }
INLINE vi minimum8(vi a, vi b) { return (vi)_mm512_min_epu8(AS(a), AS(b)); }
INLINE vi excess8(vi a, vi b) { return (vi)_mm512_subs_epu8(AS(a), AS(b)); }
INLINE vf larger_magnitude(vf magnitude, vf value) { return _mm512_range_ps(magnitude, value, 0xB); }
INLINE int any_bits(vi value) { return _mm512_test_epi32_mask(AS(value), AS(value)) != 0; }

INLINE __m256i low_half(vi value) { return _mm512_castsi512_si256(AS(value)); }
INLINE __m256i high_half(vi value) { return _mm512_extracti64x4_epi64(AS(value), 1); }
INLINE __m512i join(__m256i low, __m256i high) { return _mm512_inserti64x4(_mm512_castsi256_si512(low), high, 1); }
INLINE int32_t reduce_add(vi value) { return reduce_add256(_mm256_add_epi32(low_half(value), high_half(value))); }
INLINE int32_t reduce_max(vi value) { return reduce_max256(_mm256_max_epi32(low_half(value), high_half(value))); }

INLINE vi with_signs(vi bytes, vi signs)
{
    return (vi)_mm512_mask_sub_epi8(AS(bytes), _mm512_movepi8_mask(AS(signs)), _mm512_setzero_si512(), AS(bytes));
}

INLINE void widen_and_shift(vi bytes, vi counts, vi *even, vi *odd)
{
    *even = (vi)_mm512_srav_epi16(AS((vu16)bytes << 8), AS((vu16)counts & 0xFF));
    *odd = (vi)_mm512_srav_epi16(AS((vu16)bytes & 0xFF00), AS((vu16)counts >> 8));
}

INLINE void store_byte_maxima(int8_t *to, const vi quads[8])
{
    __m512i a = MAXIMA_IN_LANES(_mm512, __m512i, quads), b = MAXIMA_IN_LANES(_mm512, __m512i, quads + 4);
    a = _mm512_max_epi8(_mm512_permutex2var_epi64(a, _mm512_setr_epi64(0, 1, 8, 9, 2, 3, 10, 11), b),
                        _mm512_permutex2var_epi64(a, _mm512_setr_epi64(4, 5, 12, 13, 6, 7, 14, 15), b));
    _mm256_storeu_si256((void *)to, _mm256_max_epi8(low_half((vi)a), high_half((vi)a)));
}

INLINE vi look_up_nibbles(const void *table, vi codes)
{
    return (vi)_mm512_shuffle_epi8(_mm512_broadcast_i32x4(load128(table)), AS(codes));
}

/* Only the lowest seven bits of each 16-bit code count. */
INLINE vu16 look_up_words(const uint16_t *table, vu16 codes)
{
    __m512i low = _mm512_permutex2var_epi16(AS(load(table)), AS(codes), AS(load(table + 32)));
    __m512i high = _mm512_permutex2var_epi16(AS(load(table + 64)), AS(codes), AS(load(table + 96)));
    return (vu16)_mm512_mask_blend_epi16(_mm512_test_epi16_mask(AS(codes), _mm512_set1_epi16(64)), low, high);
}

INLINE void look_up_magnitudes(const CodeTable *table, vi codes, vu16 *even, vu16 *odd)
{
    *even = look_up_words(table->tagged, (vu16)codes);
    *odd = look_up_words(table->tagged, (vu16)codes >> 8);
}

INLINE void transpose_quads(const uint8_t *from, ptrdiff_t stride, vi quads[4])
{
    __m512i lines[4];
    UNROLLED for (int i = 0; i < 4; i++) {
        const uint8_t *line = from + i * stride;
        lines[i] = _mm512_castsi256_si512(load_pair(line, line + 4 * stride));
        lines[i] = _mm512_inserti32x4(lines[i], load128(line + 8 * stride), 2);
        lines[i] = _mm512_inserti32x4(lines[i], load128(line + 12 * stride), 3);
    }
    TRANSPOSE_IN_LANES(_mm512, __m512i, lines, quads);
}

INLINE vi load_runs(const uint8_t *from, ptrdiff_t gap) { return (vi)join(load256(from), load256(from + gap)); }
INLINE vi load_twice(const uint8_t *from) { return (vi)_mm512_broadcast_i64x4(load256(from)); }
INLINE vi add_across(const vi four[4]) { return (vi)ADD_ACROSS(_mm512, __m512i, four); }

INLINE void interleave_rows(const vi rows[4], vi quads[4])
{
    INTERLEAVE_IN_LANES(_mm512, __m512i, ((const __m512i *)rows), quads);
}

INLINE void interleave_quads(const uint8_t *from, ptrdiff_t stride, ptrdiff_t gap, vi quads[4])
{
    const vi order = {0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15};
    __m512i rows[4];
    UNROLLED for (int i = 0; i < 4; i++, from += stride)
        rows[i] = _mm512_permutexvar_epi32(AS(order), join(load256(from), load256(from + gap)));
    INTERLEAVE_IN_LANES(_mm512, __m512i, rows, quads);
}

INLINE vi narrow_to_halves(vi a, vi b)
{
    return (vi)_mm512_permutexvar_epi64(_mm512_setr_epi64(0, 2, 4, 6, 1, 3, 5, 7), _mm512_packus_epi32(AS(a), AS(b)));
}

INLINE vi narrow_to_bytes(const vi four[4])
{
    const vi order = {0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15};
    return (vi)_mm512_permutexvar_epi32(AS(order), PACK_IN_LANES(_mm512, __m512i, four));
}

INLINE vu16 load8(const uint8_t *from) { return (vu16)_mm512_cvtepu8_epi16(load256(from)); }
INLINE vi load16(const void *from) { return (vi)_mm512_cvtepu16_epi32(load256(from)); }
INLINE vf load_float16(const void *from) { return _mm512_cvtph_ps(load256(from)); }
INLINE void store_float16(void *to, vf value) { _mm256_storeu_si256(to, _mm512_cvtps_ph(value, 0)); }
INLINE vf round_to_float16(vf value) { return _mm512_cvtph_ps(_mm512_cvtps_ph(value, 0)); }

static const GemmKernel int4_winograd;
#define OWN_KERNELS &int4_winograd,
#include "../micro/table.h"

/* Half of Zen's vector units cannot multiply. With 512 bits, Intel's cores have only two, which do either job. */
static int has_spare_adders(const GemmShape *shape) { return __builtin_cpu_is("amd"); }

PACKED_INTEGER_KERNEL(int4_winograd, WINOGRAD, .applies = is_int4, .pays = has_spare_adders);
