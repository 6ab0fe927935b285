/* Integer dot products on a register tile, in whichever form this path multiplies fastest. */

/* How a lane holds its elements: four raw codes, four int8, two int16, four bytes so small that many of their
   products fit 16 bits, or four so small that winograd.h can add them. */
typedef enum { CODES, BYTES, PAIRS, NIBBLES, WINOGRAD } Form;

#ifdef BYTE_DOT
#define INT8_FORM BYTES
#else
#define INT8_FORM PAIRS
#endif
#ifdef NIBBLE_DOT
#define INT4_FORM NIBBLES
#else
#define INT4_FORM INT8_FORM
#endif
#ifndef WEIGHT_BIAS
#define WEIGHT_BIAS 0
#endif

#define WIDTH_OF(form) ((form) == PAIRS ? 2 : 1)

enum { BLOCK_QUADS = BLOCK / 4, BLOCK_PAIRS = BLOCK / 2 };

/* Where element k of a block is among 16-bit elements in the order of pairs: the even ones, then the odd. */
INLINE int pair_position(int k) { return k % 2 * BLOCK_PAIRS + k / 2; }

INLINE vi even_integers(vi quads) { return (vi)((vi16)((vu16)quads << 8) >> 8); }
INLINE vi odd_integers(vi quads) { return (vi)((vi16)quads >> 8); }

/* What is added to weights of at most this magnitude, for an instruction that wants them unsigned. */
INLINE int weight_bias(Form form, int magnitude)
{
    return form == NIBBLES ? magnitude : form == WINOGRAD ? 2 * magnitude : form == BYTES ? WEIGHT_BIAS : 0;
}

INLINE vi biased_weights(vi bytes, int bias) { return (vi)((vu8)bytes + (uint8_t)bias); }

/* Put four bytes of weights for each lane in their form. Pairs take two steps, BLOCK_QUADS apart. */
INLINE void put_weights(Form form, int bias, vi quads, vi *to)
{
    if (form == PAIRS) {
        to[0] = even_integers(quads);
        to[BLOCK_QUADS * TILE_VECTORS] = odd_integers(quads);
    } else {
        to[0] = biased_weights(quads, bias);
    }
}

/* Put whole blocks of a row in their form. */
INLINE void put_row(Form form, const int8_t *restrict values, int count, char *restrict to)
{
    if (form != PAIRS)
        memcpy(to, values, (size_t)count);
    else
        for (int block = 0; block < count; block += BLOCK)
            for (int pair = 0; pair < BLOCK_PAIRS; pair++) {
                ((int16_t *)to)[block + pair] = values[block + 2 * pair];
                ((int16_t *)to)[block + BLOCK_PAIRS + pair] = values[block + 2 * pair + 1];
            }
}

INLINE int32_t row_sum(const int8_t *values, int count)
{
    int32_t sum = 0;
    for (int i = 0; i < count; i++)
        sum += values[i];
    return sum;
}

INLINE vi dot(Form form, vi sums, vi weights, vi activations)
{
#ifdef BYTE_DOT
    if (form == BYTES)
        return dot_quads(sums, weights, activations);
#endif
#ifdef NIBBLE_DOT
    if (form == NIBBLES)
        return dot_nibbles(sums, weights, activations);
#endif
    (void)form;
    return dot_pairs(sums, weights, activations);
}

/* The same, with one word of activations for every lane. The four bytes after it must be readable. */
INLINE vi dot_by_word(Form form, vi sums, vi weights, const char *word)
{
#ifdef DOT_BY_WORD
    return form == BYTES ? dot_quads_by_word(sums, weights, word) : dot_pairs_by_word(sums, weights, word);
#else
    return dot(form, sums, weights, splat(load_word(word)));
#endif
}

/* Add sums that `dot` has made to 32-bit ones. */
INLINE vi add_sums(Form form, vi totals, vi sums)
{
    return form == NIBBLES ? dot_pairs(totals, sums, splat(0x10001)) : wrapping_add(totals, sums);
}

typedef vi Sums[MR][TILE_VECTORS];

INLINE void dot_step(Form form, const int rows, const char *words, ptrdiff_t pitch, const vi *weights, Sums sums)
{
    FOR_TILE(rows, r, v) sums[r][v] = dot_by_word(form, sums[r][v], weights[v], words + r * pitch);
}

/* Add the products over `count` of k, which is not 0, of rows `pitch` bytes apart.
   Unless `ahead` is 0, also prefetch as much as a whole tile reads, from that many bytes on. */
INLINE void dot_steps(Form form, const int rows, const char *packed, ptrdiff_t pitch, const vi *weights, int count,
                      ptrdiff_t ahead, Sums sums)
{
    uintptr_t next = (uintptr_t)packed + (uintptr_t)ahead;
    const char *end = packed + count * WIDTH_OF(form);
    NOT_UNROLLED do {
        dot_step(form, rows, packed, pitch, weights, sums);
        weights += TILE_VECTORS;
        if (ahead && form == BYTES) /* the other forms have no issue slot to spare */
            __builtin_prefetch((const void *)(next += 4 * MR));
    } while ((packed += 4) != end);
    FOR_TILE(rows, r, v) PIN(sums[r][v]);
}

/* Set `sums` to the products with weights that have `bias` added. row_sums[r * sums_pitch] is row r's own sum. */
INLINE void dot_tile(Form form, const int rows, const char *packed, ptrdiff_t pitch, const vi *weights, int count,
                     ptrdiff_t ahead, int bias, const int32_t *row_sums, ptrdiff_t sums_pitch, Sums sums)
{
    FOR_TILE(rows, r, v) sums[r][v] = splat(form == NIBBLES ? 0 : -bias * row_sums[r * sums_pitch]);
    dot_steps(form, rows, packed, pitch, weights, count, ahead, sums);
    if (form == NIBBLES) {
        FOR_TILE(rows, r, v) sums[r][v] = add_sums(form, splat(-bias * row_sums[r * sums_pitch]), sums[r][v]);
    }
}
