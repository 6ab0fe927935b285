/* Vector types of the width that the including code path chose, and the operations that need no intrinsic.

   A file in isa/ defines LANES (32-bit lanes in a vector) and TILE_VECTORS (vectors across a register tile), includes
   this file, defines the primitives that isa/portable.c spells out, and includes table.h. It may also define:

   REGISTER_CLASS  the inline assembler's letter for a vector register
   BYTE_DOT        it has dot_quads, which adds each lane's four byte products exactly
   WEIGHT_BIAS     what dot_quads or maddubs.h needs added to weights, to make them unsigned
   NIBBLE_DOT      it has dot_nibbles, which adds two products of small bytes to each 16-bit lane
   DOT_BY_WORD     it has dot_quads_by_word and dot_pairs_by_word, which need no broadcast
   OWN_KERNELS     its own entries for the table of GEMM kernels, each followed by a comma; see table.h */
#include <string.h>

#include "../fpmode.h"
#include "../kernels.h"
#include "../prefetch.h"

#define INLINE static inline __attribute__((always_inline))
#define NOINLINE static __attribute__((noinline))
#define UNROLLED _Pragma("GCC unroll 32")
#define NOT_UNROLLED _Pragma("GCC unroll 1")

/* Put a value in a register here and now. Without it GCC reorders a tile's arithmetic, and spills its sums. */
#ifdef REGISTER_CLASS
#define PIN(value) __asm__ volatile("" : "+" REGISTER_CLASS(value))
#else
#define PIN(value) (void)0
#endif

enum {
    VECTOR_BYTES = 4 * LANES,
    PANEL_VECTORS = PANEL / LANES,
    MICRO_PANELS = PANEL_VECTORS / TILE_VECTORS, /* register tiles across a panel */
    NR = TILE_VECTORS * LANES,
    MAGNITUDE = 0x7FFFFFFF,
    EXPONENT = 0x7F800000,
    QUIET_NAN = 0x7FC00000
};

typedef float vf __attribute__((vector_size(VECTOR_BYTES)));
typedef int32_t vi __attribute__((vector_size(VECTOR_BYTES)));
typedef uint32_t vu __attribute__((vector_size(VECTOR_BYTES)));
typedef uint64_t vu64 __attribute__((vector_size(VECTOR_BYTES)));
typedef int16_t vi16 __attribute__((vector_size(VECTOR_BYTES)));
typedef uint16_t vu16 __attribute__((vector_size(VECTOR_BYTES)));
typedef int8_t vi8 __attribute__((vector_size(VECTOR_BYTES)));
typedef uint8_t vu8 __attribute__((vector_size(VECTOR_BYTES)));

INLINE vi splat(int32_t value) { return (vi){0} + value; }

INLINE int32_t bits_of(float value)
{
    int32_t bits;
    memcpy(&bits, &value, 4);
    return bits;
}

INLINE float float_of(int32_t bits)
{
    float value;
    memcpy(&value, &bits, 4);
    return value;
}

INLINE vf splat_float(float value) { return value - (vf){0}; }

INLINE int32_t load_word(const void *from)
{
    int32_t word;
    memcpy(&word, from, 4);
    return word;
}

INLINE vi load(const void *from)
{
    vi value;
    memcpy(&value, from, sizeof value);
    return value;
}

INLINE void store(void *to, vi value) { memcpy(to, &value, sizeof value); }
INLINE vi choose(vi mask, vi yes, vi no) { return (mask & yes) | (~mask & no); }
INLINE vi wrapping_add(vi a, vi b) { return (vi)((vu)a + (vu)b); }
INLINE vi add_bytes(vi a, vi b) { return (vi)((vu8)a + (vu8)b); }
INLINE vi sign_of(vi bits) { return bits & ~MAGNITUDE; }
INLINE vf to_float(vi value) { return __builtin_convertvector(value, vf); }
INLINE vi to_integer(vf value) { return __builtin_convertvector(value, vi); }
INLINE int least(int a, int b) { return a < b ? a : b; }
INLINE int most(int a, int b) { return a > b ? a : b; }
INLINE int round_up(int value, int step) { return (value + step - 1) / step * step; }

/* Float32 bits rounded to bfloat16, ties to even, and left in the high half. Not for NaN. */
INLINE vi round_to_bfloat16(vi bits) { return (vi)(((vu)bits + 0x7FFF + ((vu)bits >> 16 & 1)) & 0xFFFF0000); }

/* Expand CALL(rows) with a constant for each height of a register tile. */
#define FOR_TILE_HEIGHT(rows, CALL) \
    switch (rows) {                 \
    case 1: CALL(1); break;         \
    case 2: CALL(2); break;         \
    case 3: CALL(3); break;         \
    case 4: CALL(4); break;         \
    case 5: CALL(5); break;         \
    default: CALL((int)MR);         \
    }

#define FOR_TILE(rows, r, v) \
    UNROLLED for (int r = 0; r < (rows); r++) UNROLLED for (int v = 0; v < TILE_VECTORS; v++)

/* The same, in one of several branches that update `state`. GCC would load all of it ahead of them, and spill it. */
#define FOR_STATE(rows, r, v)           \
    __asm__ volatile("" : "+r"(state)); \
    FOR_TILE(rows, r, v)
