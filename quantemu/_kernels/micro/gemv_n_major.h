/* A few rows times weights whose n is contiguous. Four rows of weights become quads in registers. That shuffles the
   columns, whose sums are put in order only at the end. */

enum { N_MAJOR_MR = TILE_VECTORS == 4 ? MR : 4 }; /* the shuffles need registers too */

/* Add the products with TILE_VECTORS of the four vectors that the columns at `from` make, starting at `vector`. */
INLINE void n_major_pass(Form form, Storage storage, const int height, const char *packed, ptrdiff_t pitch,
                         const Patch *patch, const uint8_t *from, const int vector, uintptr_t next, int32_t *state)
{
    const ptrdiff_t stride = patch->stride, gap = patch->gap;
    const char *end = packed + patch->depth * WIDTH_OF(form);
    Sums sums;
    FOR_TILE(height, r, v) sums[r][v] = form == NIBBLES ? (vi){0} : load(state + r * PANEL + v * LANES);
    NOT_UNROLLED do {
        vi rows[4], quads[4];
        UNROLLED for (int i = 0; i < 4; i++)
            rows[i] = load_codes(storage, from + i * stride, gap);
        UNROLLED for (int i = 0; i < (4 * NR + PANEL - 1) / PANEL; i++)
            prefetch_at((const void *)next, i * stride + (storage == PACKED_INT4 ? 0 : i % 2 * gap));
        interleave_rows(rows, quads);
        UNROLLED for (int v = 0; v < TILE_VECTORS; v++)
            quads[v] = as_weights(form, storage, quads[vector + v], lane_numbers() / 4 * 16 + 4 * (vector + v));
        if (form == PAIRS) {
            vi even[TILE_VECTORS], odd[TILE_VECTORS];
            UNROLLED for (int v = 0; v < TILE_VECTORS; v++)
                even[v] = even_integers(quads[v]), odd[v] = odd_integers(quads[v]);
            dot_step(form, height, packed, pitch, even, sums);
            dot_step(form, height, packed + 4, pitch, odd, sums);
        } else {
            dot_step(form, height, packed, pitch, quads, sums);
        }
        from += 4 * stride, next += (uintptr_t)(4 * stride);
    } while ((packed += 4 * WIDTH_OF(form)) != end);
    FOR_TILE(height, r, v) PIN(sums[r][v]);
    FOR_STATE(height, r, v) {
        int32_t *to = state + r * PANEL + v * LANES;
        store(to, form == NIBBLES ? add_sums(form, load(to), sums[r][v]) : sums[r][v]);
    }
}

/* Add the products of up to N_MAJOR_MR rows with a patch that is one panel wide. The passes share the prefetching. */
INLINE void n_major_tile(Form form, Storage storage, const int height, const char *packed, ptrdiff_t pitch,
                         const Patch *patch, int32_t *state)
{
    NOT_UNROLLED for (int first = 0; first < PANEL; first += VECTOR_BYTES)
        UNROLLED for (int vector = 0; vector < 4; vector += TILE_VECTORS) {
            int column = first + vector * LANES, row = 4 * column / PANEL;
            ptrdiff_t ahead = patch->ahead + row * patch->stride + (storage == PACKED_INT4 ? 0 : row % 2 * patch->gap);
            n_major_pass(form, storage, height, packed, pitch, patch,
                         patch->first + run_offset(bytes_of(storage, first), patch->gap), vector,
                         (uintptr_t)patch->first + (uintptr_t)ahead, state + column);
        }
}

/* Put a row's sums in the order of the columns. */
INLINE void order_columns(Storage storage, int32_t *state)
{
    for (int first = 0; first < PANEL; first += VECTOR_BYTES) {
        int32_t loaded[VECTOR_BYTES]; /* in the order of load_codes's bytes */
        UNROLLED for (int part = 0; part < LANES; part++)
            memcpy(loaded + 4 * part, state + first + part % 4 * LANES + part / 4 * 4, 16);
        if (storage != PACKED_INT4)
            memcpy(state + first, loaded, sizeof loaded);
        else
            for (int i = 0; i < VECTOR_BYTES / 2; i++)
                state[first + 2 * i] = loaded[i], state[first + 2 * i + 1] = loaded[VECTOR_BYTES / 2 + i];
    }
}
