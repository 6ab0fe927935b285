/* AVX2 with the 256-bit dot products of AVX-VNNI, for CPUs that have those but no AVX-512. */
#define PATH avxvnni
#define BYTE_DOT
#include "avx2.h"

/* As in avx512.c, the intrinsics would make GCC copy every accumulator. Without {vex} these would be AVX-512's. */
#define DOT(name, sums, a, b) __asm__("%{vex%} vp" #name " %2, %1, %0" : "+x"(sums) : "x"(a), "x"(b))

INLINE vi dot_quads(vi sums, vi weights, vi activations)
{
    DOT(dpbusd, sums, weights, activations);
    return sums;
}

INLINE vi dot_pairs(vi sums, vi a, vi b)
{
    DOT(dpwssd, sums, a, b);
    return sums;
}

#include "../micro/table.h"
