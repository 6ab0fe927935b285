/* Reading codes from any layout, one to a byte. NZ blocks and nibbles are undone here, a K block at a time.

   A panel of "quads" holds four consecutive k of one column in each lane, one micro-panel after another:
   quads[(micro_panel * steps + k / 4) * TILE_VECTORS + vector]. A panel of "pairs" has two 16-bit elements in a
   lane and twice the steps. Within a block, its steps 0 to 7 hold the even bytes of the eight quads, and 8 to 15 the
   odd. */

INLINE uint8_t widen_nibble(int nibble, int sign) { return (uint8_t)(((nibble & 15) ^ sign) - sign); }

/* Unpack VECTOR_BYTES nibbles. */
INLINE void unpack_nibbles(const uint8_t *from, uint8_t sign, uint8_t *to)
{
    vu16 bytes = load8(from);
    store(to, (vi)(((vu8)((bytes | bytes << 4) & 0x0F0F) ^ sign) - sign));
}

INLINE void read_evenly(const Matrix *matrix, int64_t at, int64_t stride, int count, uint8_t *restrict to)
{
    const uint8_t *restrict data = matrix->data;
    int sign = matrix->is_int4 ? 8 : 0, done = 0;
    if (matrix->bits == 4) {
        if (stride == 1 && at % 2 == 0)
            for (; done + VECTOR_BYTES <= count; done += VECTOR_BYTES)
                unpack_nibbles(data + (at + done) / 2, (uint8_t)sign, to + done);
        for (int i = done; i < count; i++)
            to[i] = widen_nibble(data[(at + i * stride) >> 1] >> ((at + i * stride) & 1) * 4, sign);
        return;
    }
    if (stride == 1)
        memcpy(to, data + at, (size_t)count);
    else if (stride == 0)
        memset(to, data[at], (size_t)count);
    else
        for (int i = 0; i < count; i++)
            to[i] = data[at + i * stride];
    if (matrix->is_nibble)
        for (int i = 0; i < count; i++)
            to[i] = widen_nibble(to[i], sign);
}

INLINE int64_t position(const Matrix *matrix, int64_t outer, int64_t inner)
{
    int64_t at = matrix->start + outer * matrix->outer_stride;
    if (!matrix->block)
        return at + inner * matrix->inner_stride;
    return at + inner / matrix->block * matrix->block_stride + inner % matrix->block * matrix->inner_stride;
}

/* Copy a rectangle, given along the stored axes, to rows `pitch` bytes apart. */
static void read_rectangle(const Matrix *matrix, int64_t outer, int outers, int64_t inner, int inners, uint8_t *to,
                           int pitch)
{
    for (int done = 0, run; done < inners; done += run) {
        int64_t at = position(matrix, outer, inner + done);
        run = inners - done;
        if (matrix->block && matrix->block - (inner + done) % matrix->block < run)
            run = (int)(matrix->block - (inner + done) % matrix->block);
        if (matrix->bits == 4 && matrix->inner_stride == 1 && (at | matrix->outer_stride) % 2 == 0 &&
            run % VECTOR_BYTES == 0) {
            const uint8_t *from = matrix->data + at / 2, sign = matrix->is_int4 ? 8 : 0;
            ptrdiff_t stride = matrix->outer_stride / 2;
            for (ptrdiff_t i = 0; i < outers; i++)
                NOT_UNROLLED for (ptrdiff_t byte = 0; byte < run / 2; byte += VECTOR_BYTES / 2)
                    unpack_nibbles(from + i * stride + byte, sign, to + i * pitch + done + 2 * byte);
            continue;
        }
        for (int i = 0; i < outers; i++)
            read_evenly(matrix, at + i * matrix->outer_stride, matrix->inner_stride, run, to + i * pitch + done);
    }
}

/* Copy `count` codes of one line, and pad them to whole blocks. */
static void read_line(const Matrix *matrix, int64_t line, int64_t k, int count, uint8_t *to)
{
    if (matrix->k_is_inner)
        read_rectangle(matrix, line, 1, k, count, to, 0);
    else
        read_evenly(matrix, position(matrix, k, line), matrix->outer_stride, count, to);
    memset(to + count, 0, (size_t)(round_up(count, BLOCK) - count));
}

enum { LARGEST_INT4 = 8 };

/* Write one vector of a panel. */
INLINE void emit(vi *panel, Form form, int quads, int quad, int vector, vi value)
{
    int micro_panel = vector / TILE_VECTORS, step = form == PAIRS ? quad + (quad & -BLOCK_QUADS) : quad;
    put_weights(form, weight_bias(form, LARGEST_INT4), value,
                panel + (WIDTH_OF(form) * micro_panel * quads + step) * TILE_VECTORS + vector % TILE_VECTORS);
}

/* Fill a panel from `columns` lines and `count` of k; the rest of the last block and vector is zero.
   `staging` has PANEL * MAX_KC bytes, for what is not already whole runs of 32 bytes. */
INLINE void fetch_panel(const Matrix *matrix, int64_t column, int columns, int64_t k, int count, Form form,
                        uint8_t *staging, vi *panel)
{
    int padded = round_up(count, BLOCK), quads = padded / 4, k_is_inner = matrix->k_is_inner;
    int64_t outer = k_is_inner ? column : k, inner = k_is_inner ? k : column;
    int whole = columns == PANEL && count == padded;
    const uint8_t *from = staging;
    ptrdiff_t stride = k_is_inner ? padded : PANEL, gap = 32;

    /* Raw codes that have a byte each need only their high halves cleared. */
    int is_plain = form == CODES ? matrix->bits == 8 : !matrix->is_nibble;
    const vi mask = splat(form == CODES && matrix->is_nibble ? 0x0F0F0F0F : -1);
    if (whole && is_plain && matrix->inner_stride == 1 && (matrix->block == 0 || matrix->block == 32)) {
        from = matrix->data + position(matrix, outer, inner);
        stride = matrix->outer_stride;
        gap = matrix->block ? matrix->block_stride : 32;
    } else if (whole && matrix->inner_stride == 1 && matrix->block == 32 && matrix->outer_stride == 32) {
        /* Nibbles in NZ keep their order, which lets whole vectors be unpacked. */
        stride = 32, gap = 32 * (k_is_inner ? PANEL : padded);
        for (int at = 0; at < PANEL * padded; at += (int)gap)
            read_evenly(matrix, position(matrix, outer, inner + at / gap * 32), 1, (int)gap, staging + at);
    } else {
        if (!whole)
            memset(staging, 0, (size_t)(PANEL * padded));
        read_rectangle(matrix, outer, k_is_inner ? columns : count, inner, k_is_inner ? count : columns, staging,
                       (int)stride);
    }

    vi four[4];
    if (k_is_inner) {
        for (int vector = 0; vector < PANEL_VECTORS; vector++)
            for (int quad = 0; quad < quads; quad += BLOCK_QUADS)
                UNROLLED for (int half = 0; half < 2; half++) {
                    const uint8_t *block = from + vector * LANES * stride + quad / BLOCK_QUADS * gap;
                    transpose_quads(block + 16 * half, stride, four);
                    UNROLLED for (int i = 0; i < 4; i++)
                        emit(panel, form, quads, quad + 4 * half + i, vector, four[i] & mask);
                }
    } else {
        for (int quad = 0; quad < quads; quad++)
            UNROLLED for (int first = 0; first < PANEL; first += VECTOR_BYTES) {
                interleave_quads(from + 4 * quad * stride + first / 32 * gap + first % 32, stride, gap, four);
                UNROLLED for (int i = 0; i < 4; i++)
                    emit(panel, form, quads, quad, first / LANES + i, four[i] & mask);
            }
    }
}
