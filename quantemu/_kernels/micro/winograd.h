/* Int4 dot products that trade multiplications for additions (Winograd, 1968):

       a0 w0 + a1 w1 = (a0 + w1)(a1 + w0) - a0 a1 - w0 w1

   Here 0 and 1 are consecutive steps. The last two products belong to a row alone and to a column alone, so they are
   summed while packing. The weights' bias keeps both factors from 0 to 30, so the result is exact.
   This pays on a core that has adders to spare while it multiplies. To fill both, only some vectors take the trade. */

enum {
    WINOGRAD_MR = MR - 1, /* two steps' weights are in registers at once, which leaves room for fewer sums */
    WINOGRAD_VECTORS = TILE_VECTORS / 2
};

/* For each micro-panel, the sums of its columns' own products over the blocks before each one. */
typedef vi ColumnTerms[MAX_KC / BLOCK + 1][WINOGRAD_VECTORS];

/* The sum of a row's own products, over whole vectors. */
INLINE int32_t row_term(const int8_t *values, int count)
{
    vi sum = {0};
    for (int at = 0; at < count; at += VECTOR_BYTES) {
        vi steps = load(values + at), odd_steps = (vi)((vu64)steps >> 32);
        sum = dot_pairs(sum, even_integers(steps), even_integers(odd_steps));
        sum = dot_pairs(sum, odd_integers(steps), odd_integers(odd_steps));
    }
    return reduce_add(sum);
}

INLINE void sum_column_terms(const vi *weights, int blocks, ColumnTerms terms)
{
    vi sums[WINOGRAD_VECTORS];
    UNROLLED for (int v = 0; v < WINOGRAD_VECTORS; v++)
        terms[0][v] = sums[v] = (vi){0};
    for (int block = 0; block < blocks; block++, weights += BLOCK_QUADS * TILE_VECTORS)
        UNROLLED for (int v = 0; v < WINOGRAD_VECTORS; v++) {
            vi sum = {0};
            UNROLLED for (int step = 0; step < BLOCK_QUADS; step += 2)
                sum = dot(BYTES, sum, weights[step * TILE_VECTORS + v], weights[(step + 1) * TILE_VECTORS + v]);
            terms[block + 1][v] = sums[v] += sum;
        }
}

/* As dot_tile, for up to WINOGRAD_MR rows. `terms` starts at the first block. */
INLINE void winograd_tile(const int rows, const char *packed, ptrdiff_t pitch, const vi *weights, int count,
                         ptrdiff_t ahead, int bias, const RowSums *row_sums, const vi (*terms)[WINOGRAD_VECTORS],
                         Sums sums)
{
    uintptr_t next = (uintptr_t)packed + (uintptr_t)ahead;
    const char *end = packed + count;
    FOR_TILE(rows, r, v) {
        int32_t start = -bias * row_sums[r].sum;
        sums[r][v] = v < WINOGRAD_VECTORS ? terms[0][v] - terms[count / BLOCK][v] + (start - row_sums[r].term)
                                         : splat(start);
        PIN(sums[r][v]);
    }
    NOT_UNROLLED do {
        vi w0[TILE_VECTORS], w1[TILE_VECTORS];
        UNROLLED for (int v = 0; v < TILE_VECTORS; v++) {
            w0[v] = weights[v], w1[v] = weights[TILE_VECTORS + v];
            PIN(w0[v]);
            PIN(w1[v]);
        }
        UNROLLED for (int r = 0; r < rows; r++) {
            vi a0 = splat(load_word(packed + r * pitch)), a1 = splat(load_word(packed + r * pitch + 4));
            UNROLLED for (int v = 0; v < TILE_VECTORS; v++) {
                sums[r][v] = v < WINOGRAD_VECTORS ? dot(BYTES, sums[r][v], add_bytes(a0, w1[v]), add_bytes(a1, w0[v]))
                                                 : dot(BYTES, dot(BYTES, sums[r][v], w0[v], a0), w1[v], a1);
                PIN(sums[r][v]);
            }
        }
        weights += 2 * TILE_VECTORS;
        __builtin_prefetch((const void *)(next += 8 * WINOGRAD_MR));
    } while ((packed += 8) != end);
    FOR_TILE(rows, r, v) PIN(sums[r][v]);
}
