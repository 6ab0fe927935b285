/* AVX-512 intrinsics built from AVX2 ones, so that tests can run that path on a CPU without it. For GCC. */
#pragma GCC target("avx2,fma,f16c")
#define SIMDE_ENABLE_NATIVE_ALIASES
#include <simde/x86/avx512.h>

/* What SIMDe 0.7 lacks. Later releases have some of these as macros, hence each #undef. */
typedef uint8_t simde_u8x32 __attribute__((vector_size(32)));
typedef uint16_t simde_u16x32 __attribute__((vector_size(64)));
typedef uint16_t simde_u16x16 __attribute__((vector_size(32)));
typedef uint32_t simde_u32x16 __attribute__((vector_size(64)));

#undef _mm512_cvtepu16_epi32
#define _mm512_cvtepu16_epi32(a) ((__m512i)__builtin_convertvector((simde_u16x16)(a), simde_u32x16))
#undef _mm512_cvtepu8_epi16
#define _mm512_cvtepu8_epi16(a) ((__m512i)__builtin_convertvector((simde_u8x32)(a), simde_u16x32))

typedef union {
    __m512 floats;
    __m256 float_halves[2];
    __m256i float16s;
    __m128i float16_halves[2];
} SimdeHalves;

#undef _mm512_cvtph_ps
#define _mm512_cvtph_ps(a)                                                                                    \
    ({                                                                                                        \
        SimdeHalves narrow_ = {.float16s = (a)};                                                              \
        (SimdeHalves){.float_halves = {_mm256_cvtph_ps(narrow_.float16_halves[0]),                            \
                                       _mm256_cvtph_ps(narrow_.float16_halves[1])}}.floats;                   \
    })
#undef _mm512_cvtps_ph
#define _mm512_cvtps_ph(a, rounding)                                                                          \
    ({                                                                                                        \
        SimdeHalves wide_ = {.floats = (a)};                                                                  \
        (SimdeHalves){.float16_halves = {_mm256_cvtps_ph(wide_.float_halves[0], rounding),                    \
                                         _mm256_cvtps_ph(wide_.float_halves[1], rounding)}}.float16s;         \
    })
