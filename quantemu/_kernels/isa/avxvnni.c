/* AVX2 with the 256-bit dot products of AVX-VNNI, for CPUs that have those but no AVX-512. */
#define PATH avxvnni
#define BYTE_DOT
#include "avx2.h"

/* As in avx512.c, the intrinsics would make GCC copy every accumulator. Without {vex} these would be AVX-512's. */
#define DOT(name, sums, a, b) __asm__("%{vex%} vp" #name " %2, %1, %0" : "+x"(sums) : "x"(a), "x"(b))
#include "vnni.h"

#include "../micro/table.h"
