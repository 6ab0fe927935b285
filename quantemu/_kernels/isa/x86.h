/* Pieces that the AVX2 and AVX-512 paths share. */

INLINE __m128i load128(const void *from) { return _mm_loadu_si128(from); }
INLINE __m256i load256(const void *from) { return _mm256_loadu_si256(from); }

INLINE __m256i load_pair(const void *low, const void *high)
{
    return _mm256_inserti128_si256(_mm256_castsi128_si256(load128(low)), load128(high), 1);
}

#define REDUCTION(name, merged)                                                                        \
    INLINE int32_t name(__m256i value)                                                            \
    {                                                                                             \
        __m128i half = merged(_mm256_castsi256_si128(value), _mm256_extracti128_si256(value, 1)); \
        half = merged(half, _mm_shuffle_epi32(half, 0x4E));                                       \
        return _mm_cvtsi128_si32(merged(half, _mm_shuffle_epi32(half, 0xB1)));                    \
    }
REDUCTION(reduce_add256, _mm_add_epi32)
REDUCTION(reduce_max256, _mm_max_epi32)

INLINE uint32_t greater_bytes(const int8_t *a, const int8_t *b)
{
    return (uint32_t)_mm256_movemask_epi8(_mm256_cmpgt_epi8(load256(a), load256(b)));
}

/* In each 128-bit lane, word i holds the largest signed bytes of the four words that in[i] has there. */
#define MERGE(prefix, width, a, b) prefix##_max_epi8(prefix##_unpacklo_##width(a, b), prefix##_unpackhi_##width(a, b))
#define MAXIMA_IN_LANES(prefix, type, in) \
    MERGE(prefix, epi64, MERGE(prefix, epi32, (type)(in)[0], (type)(in)[1]), \
          MERGE(prefix, epi32, (type)(in)[2], (type)(in)[3]))

/* Two rounds of unpacking within each 128-bit lane of four vectors. */
#define UNPACK_TWICE(prefix, type, in, out, first, second)                                                      \
    do {                                                                                                        \
        type low01 = prefix##_unpacklo_##first(in[0], in[1]), high01 = prefix##_unpackhi_##first(in[0], in[1]); \
        type low23 = prefix##_unpacklo_##first(in[2], in[3]), high23 = prefix##_unpackhi_##first(in[2], in[3]); \
        out[0] = (vi)prefix##_unpacklo_##second(low01, low23);                                                  \
        out[1] = (vi)prefix##_unpackhi_##second(low01, low23);                                                  \
        out[2] = (vi)prefix##_unpacklo_##second(high01, high23);                                                \
        out[3] = (vi)prefix##_unpackhi_##second(high01, high23);                                                \
    } while (0)
#define TRANSPOSE_IN_LANES(prefix, type, in, out) UNPACK_TWICE(prefix, type, in, out, epi32, epi64)
#define INTERLEAVE_IN_LANES(prefix, type, in, out) UNPACK_TWICE(prefix, type, in, out, epi8, epi16)

#define ADD_UNPACKED(prefix, width, a, b) \
    prefix##_add_epi32(prefix##_unpacklo_##width(a, b), prefix##_unpackhi_##width(a, b))
#define ADD_ACROSS(prefix, type, in)                                                    \
    ADD_UNPACKED(prefix, epi64, ADD_UNPACKED(prefix, epi32, (type)in[0], (type)in[1]), \
                 ADD_UNPACKED(prefix, epi32, (type)in[2], (type)in[3]))

#define PACK_IN_LANES(prefix, type, in)                                     \
    prefix##_packus_epi16(prefix##_packus_epi32((type)in[0], (type)in[1]), \
                          prefix##_packus_epi32((type)in[2], (type)in[3]))
