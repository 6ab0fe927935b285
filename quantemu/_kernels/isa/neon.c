/* 64-bit Arm with the dot product extension. See portable.c for what the primitives mean. */
#include <arm_neon.h>

#define PATH neon
#define LANES 4
#define TILE_VECTORS 4
#define REGISTER_CLASS "w"
#define BYTE_DOT
#define DOT_BY_WORD
#include "../micro/vector.h"

INLINE vi dot_quads(vi sums, vi weights, vi activations)
{
    return (vi)vdotq_s32((int32x4_t)sums, (int8x16_t)weights, (int8x16_t)activations);
}

INLINE vi dot_quads_by_word(vi sums, vi weights, const char *word)
{
    return (vi)vdotq_lane_s32((int32x4_t)sums, (int8x16_t)weights, vld1_s8((const int8_t *)word), 0);
}

/* Each lane's first int16, then each lane's second. A register tile shares this among its rows. */
INLINE int16x8_t unzipped(vi pairs) { return vuzp1q_s16((int16x8_t)pairs, vrev32q_s16((int16x8_t)pairs)); }

INLINE vi dot_pairs(vi sums, vi a, vi b)
{
    int16x8_t x = unzipped(a), y = unzipped(b);
    return (vi)vmlal_high_s16(vmlal_s16((int32x4_t)sums, vget_low_s16(x), vget_low_s16(y)), x, y);
}

INLINE vi dot_pairs_by_word(vi sums, vi weights, const char *word)
{
    int16x8_t x = unzipped(weights);
    int16x4_t pair = (int16x4_t)vld1_s8((const int8_t *)word);
    return (vi)vmlal_high_lane_s16(vmlal_lane_s16((int32x4_t)sums, vget_low_s16(x), pair, 0), x, pair, 1);
}

INLINE vf multiply_add(vf sums, vf a, vf b) { return (vf)vfmaq_f32((float32x4_t)sums, (float32x4_t)a, (float32x4_t)b); }
INLINE vi maximum(vi a, vi b) { return (vi)vmaxq_s32((int32x4_t)a, (int32x4_t)b); }
INLINE vi minimum(vi a, vi b) { return (vi)vminq_s32((int32x4_t)a, (int32x4_t)b); }
INLINE vi minimum_unsigned(vi a, vi b) { return (vi)vminq_u32((uint32x4_t)a, (uint32x4_t)b); }
INLINE vi maximum8(vi a, vi b) { return (vi)vmaxq_u8((uint8x16_t)a, (uint8x16_t)b); }
INLINE vi minimum8(vi a, vi b) { return (vi)vminq_u8((uint8x16_t)a, (uint8x16_t)b); }
INLINE vi excess8(vi a, vi b) { return (vi)vqsubq_u8((uint8x16_t)a, (uint8x16_t)b); }
INLINE vi with_signs(vi bytes, vi signs) { return choose((vi)((vi8)signs < 0), (vi)-(vu8)bytes, bytes); }
INLINE vf larger_magnitude(vf magnitude, vf value) { return (vf)maximum((vi)magnitude, (vi)value & MAGNITUDE); }
INLINE int any_bits(vi value) { return vmaxvq_u32((uint32x4_t)value) != 0; }
INLINE int32_t reduce_add(vi value) { return vaddvq_s32((int32x4_t)value); }
INLINE int32_t reduce_max(vi value) { return vmaxvq_s32((int32x4_t)value); }

/* The instruction shifts left by the low byte of each count, which has a sign. */
INLINE void widen_and_shift(vi bytes, vi counts, vi *even, vi *odd)
{
    vu16 left = (vu16)-(vu8)counts;
    *even = (vi)vshlq_s16((int16x8_t)((vu16)bytes << 8), (int16x8_t)left);
    *odd = (vi)vshlq_s16((int16x8_t)((vu16)bytes & 0xFF00), (int16x8_t)(left >> 8));
}

/* The largest signed bytes of each two neighbouring words: a's, then b's. */
INLINE vi merge_words(vi a, vi b)
{
    int32x4x2_t words = vuzpq_s32((int32x4_t)a, (int32x4_t)b);
    return (vi)vmaxq_s8((int8x16_t)words.val[0], (int8x16_t)words.val[1]);
}

INLINE void store_byte_maxima(int8_t *to, const vi quads[8])
{
    UNROLLED for (int q = 0; q < 8; q += 4)
        store(to + 4 * q, merge_words(merge_words(quads[q], quads[q + 1]), merge_words(quads[q + 2], quads[q + 3])));
}

INLINE uint32_t greater_bytes(const int8_t *a, const int8_t *b)
{
    const uint8x16_t bits = (uint8x16_t)vdupq_n_u64(0x8040201008040201);
    uint8x16_t sums = vpaddq_u8(vcgtq_s8(vld1q_s8(a), vld1q_s8(b)) & bits,
                                vcgtq_s8(vld1q_s8(a + 16), vld1q_s8(b + 16)) & bits);
    sums = vpaddq_u8(sums, sums);
    return ((vu)vpaddq_u8(sums, sums))[0];
}

INLINE vi look_up_nibbles(const int8_t table[16], vi codes)
{
    return (vi)vqtbl1q_s8(vld1q_s8(table), (uint8x16_t)codes);
}

INLINE uint8x16_t look_up_bytes(const uint8_t table[128], uint8x16_t index)
{
    return vqtbx4q_u8(vqtbl4q_u8(vld1q_u8_x4(table), index), vld1q_u8_x4(table + 64), index ^ 64);
}

INLINE void look_up_magnitudes(const CodeTable *table, vi codes, vu16 *even, vu16 *odd)
{
    uint8x16_t low = look_up_bytes(table->bytes[0], (uint8x16_t)codes & 127);
    uint8x16_t high = look_up_bytes(table->bytes[1], (uint8x16_t)codes & 127);
    *even = (vu16)vtrn1q_u8(low, high);
    *odd = (vu16)vtrn2q_u8(low, high);
}

INLINE void transpose_quads(const uint8_t *from, ptrdiff_t stride, vi quads[4])
{
    uint32x4x2_t even = vzipq_u32((uint32x4_t)load(from), (uint32x4_t)load(from + 2 * stride));
    uint32x4x2_t odd = vzipq_u32((uint32x4_t)load(from + stride), (uint32x4_t)load(from + 3 * stride));
    UNROLLED for (int i = 0; i < 2; i++) {
        quads[2 * i] = (vi)vzip1q_u32(even.val[i], odd.val[i]);
        quads[2 * i + 1] = (vi)vzip2q_u32(even.val[i], odd.val[i]);
    }
}

INLINE vi load_runs(const uint8_t *from, ptrdiff_t gap) { return load(from); }
INLINE vi load_twice(const uint8_t *from) { return (vi)vcombine_u8(vld1_u8(from), vld1_u8(from)); }

INLINE vi add_across(const vi four[4])
{
    const int32x4_t *in = (const int32x4_t *)four;
    return (vi)vpaddq_s32(vpaddq_s32(in[0], in[1]), vpaddq_s32(in[2], in[3]));
}

INLINE void interleave_rows(const vi rows[4], vi quads[4])
{
    uint8x16x2_t even = vzipq_u8((uint8x16_t)rows[0], (uint8x16_t)rows[2]);
    uint8x16x2_t odd = vzipq_u8((uint8x16_t)rows[1], (uint8x16_t)rows[3]);
    UNROLLED for (int i = 0; i < 2; i++) {
        quads[2 * i] = (vi)vzip1q_u8(even.val[i], odd.val[i]);
        quads[2 * i + 1] = (vi)vzip2q_u8(even.val[i], odd.val[i]);
    }
}

INLINE void interleave_quads(const uint8_t *from, ptrdiff_t stride, ptrdiff_t gap, vi quads[4])
{
    interleave_rows((vi[]){load(from), load(from + stride), load(from + 2 * stride), load(from + 3 * stride)}, quads);
}

INLINE vu16 load8(const uint8_t *from) { return (vu16)vmovl_u8(vld1_u8(from)); }
INLINE vi load16(const void *from) { return (vi)vmovl_u16((uint16x4_t)vld1_u8(from)); }
INLINE vi narrow_to_halves(vi a, vi b) { return (vi)vuzp1q_u16((uint16x8_t)a, (uint16x8_t)b); }

INLINE vi narrow_to_bytes(const vi four[4])
{
    vi low = narrow_to_halves(four[0], four[1]), high = narrow_to_halves(four[2], four[3]);
    return (vi)vuzp1q_u8((uint8x16_t)low, (uint8x16_t)high);
}

INLINE vf load_float16(const void *from) { return (vf)vcvt_f32_f16((float16x4_t)vld1_u8(from)); }
INLINE void store_float16(void *to, vf value) { vst1_u8(to, (uint8x8_t)vcvt_f16_f32((float32x4_t)value)); }
INLINE vf round_to_float16(vf value) { return (vf)vcvt_f32_f16(vcvt_f16_f32((float32x4_t)value)); }

#include "../micro/table.h"
