/* A few rows times weights whose k is contiguous. Vectors run along k, and each sum's lanes are added at the end. */

/* How many lines of weights a tile reads at once. More streams hide memory's delay, where registers allow. */
INLINE int k_major_lines(int height) { return height <= 2 ? 4 : TILE_VECTORS; }

/* Add the total of each of four vectors to four sums. */
INLINE void add_totals(const vi four[4], int32_t *to)
{
    typedef uint32_t Part __attribute__((vector_size(16)));
    Part parts[LANES / 4], totals;
    store(parts, add_across(four));
    memcpy(&totals, to, sizeof totals);
    UNROLLED for (int i = 0; i < LANES / 4; i++)
        totals += parts[i];
    memcpy(to, &totals, sizeof totals);
}

/* The weights from `k` on, as a row has its elements: packed codes come as the even ones, then the odd. */
INLINE vi load_along_k(Form form, Storage storage, const uint8_t *line, int k, ptrdiff_t gap)
{
    const uint8_t *from = line + run_offset(bytes_of(storage, k), gap);
#ifndef BYTE_DOT
    if (form == PAIRS)
        return (vi)load8_signed(from);
#endif
    return as_weights(form, storage, load_codes(storage, from, gap), 4 * lane_numbers());
}

/* Add the products of up to MR rows with a patch of four columns. */
INLINE void k_major_tile(Form form, Storage storage, const int height, const char *packed, ptrdiff_t pitch,
                         const Patch *patch, int32_t *state)
{
    const int count = k_major_lines(height);
    const ptrdiff_t gap = patch->gap, ahead = patch->ahead;
    vi totals[MR][4];
    NOT_UNROLLED for (int first = 0; first < 4; first += count) {
        const char *words = packed, *end = packed + patch->depth * WIDTH_OF(form);
        const uint8_t *lines[4];
        vi sums[MR][4];
        ptrdiff_t at = 0;
        UNROLLED for (int v = 0; v < count; v++)
            lines[v] = patch->first + least(first + v, patch->columns - 1) * patch->stride;
#define FOR_LINES(v) UNROLLED for (int v = 0; v < count; v++)
#define FOR_SUMS(r, v) UNROLLED for (int r = 0; r < height; r++) FOR_LINES(v)
        FOR_SUMS(r, v) sums[r][v] = (vi){0};
        NOT_UNROLLED do {
            FOR_LINES(v) prefetch_at(lines[v], at + ahead + (storage == PACKED_INT4 ? 0 : v % 2 * gap));
            UNROLLED for (int k = 0; k < K_MAJOR_STEP; k += VECTOR_BYTES / WIDTH_OF(form)) {
                vi weights[4];
                FOR_LINES(v) weights[v] = load_along_k(form, storage, lines[v] + at, k, gap);
                UNROLLED for (int r = 0; r < height; r++) {
                    vi activations = load(words + r * pitch + k * WIDTH_OF(form));
                    PIN(activations);
                    FOR_LINES(v) sums[r][v] = dot(form, sums[r][v], weights[v], activations);
                }
            }
            at += run_offset(bytes_of(storage, K_MAJOR_STEP), gap);
        } while ((words += K_MAJOR_STEP * WIDTH_OF(form)) != end);
        FOR_SUMS(r, v) PIN(sums[r][v]);
        FOR_SUMS(r, v) totals[r][first + v] = add_sums(form, (vi){0}, sums[r][v]);
#undef FOR_LINES
#undef FOR_SUMS
    }
    UNROLLED for (int r = 0; r < height; r++)
        add_totals(totals[r], state + r * PANEL);
}
