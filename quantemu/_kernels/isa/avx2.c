/* AVX2 with FMA and F16C. `maddubs` saturates, so int8 is widened to 16 bits unless maddubs.h can prevent that. */
#define PATH avx2
#define NIBBLE_DOT
#include "avx2.h"

/* Left to itself, GCC regroups a tile's additions and runs out of registers. */
#define ADD_IN_PLACE(add, sums, products) __asm__ volatile(add " %1, %0, %0" : "+x"(sums) : "x"(products))

INLINE vi dot_pairs(vi sums, vi a, vi b)
{
    ADD_IN_PLACE("vpaddd", sums, _mm256_madd_epi16(AS(a), AS(b)));
    return sums;
}

INLINE vi dot_nibbles(vi sums, vi weights, vi activations)
{
    ADD_IN_PLACE("vpaddw", sums, _mm256_maddubs_epi16(AS(weights), AS(activations)));
    return sums;
}

static const GemmKernel int4, int8_maddubs;
#define OWN_KERNELS &int4, &int8_maddubs,
#include "../micro/table.h"

#include "maddubs.h"

PACKED_INTEGER_KERNEL(int4, NIBBLES, .applies = is_int4);
