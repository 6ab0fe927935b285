/* Moving elements between layouts: transposing, and packing 4-bit codes. */

/* Transpose 64 lines that each hold CACHE_LINE bytes of a column. The lines are first interleaved into 32-bit words of
   neighbouring columns, so that every width ends in the same transposition of words. */
INLINE void transpose_lines(const uint8_t *from, ptrdiff_t stride, int width, char *to, ptrdiff_t pitch)
{
    const int rows = CACHE_LINE / width, lines = PANEL * width / 4;
    vi words[CACHE_LINE * PANEL / VECTOR_BYTES], four[4];
    if (width < 4) {
        vi *next = words;
        for (int line = 0; line < lines; line++, from += 4 / width * stride)
            UNROLLED for (int at = 0; at < CACHE_LINE; at += width == 1 ? VECTOR_BYTES : VECTOR_BYTES / 2) {
                if (width == 1)
                    interleave_quads(from + at, stride, 32, next);
                else
                    *next = load16(from + at) | (vi)((vu)load16(from + stride + at) << 16);
                next += width == 1 ? 4 : 1;
            }
        from = (const uint8_t *)words, stride = 4 * rows;
    }
    for (int line = 0; line < lines; line += LANES)
        for (int row = 0; row < rows; row += 4) {
            transpose_quads(from + line * stride + 4 * row, stride, four);
            UNROLLED for (int i = 0; i < 4; i++)
                store(to + (row + i) * pitch + 4 * line, four[i]);
        }
}

INLINE void gather_elements(const Source *source, int width, int rows, int64_t columns, char *to, ptrdiff_t pitch)
{
    const ptrdiff_t row_stride = source->row_stride, stride = source->column_stride;
    const int height = CACHE_LINE / width;
    for (int64_t column = 0; column < columns; column += PANEL, to += PANEL * width) {
        const char *from = source->data + column * stride;
        int count = columns - column < PANEL ? (int)(columns - column) : PANEL, row = 0;
        if (row_stride == width && count == PANEL && width <= 4)
            for (; row + height <= rows; row += height) {
                if (column + 2 * PANEL <= columns) /* the lines are too far apart for the hardware to foresee */
                    for (int i = PANEL; i < 2 * PANEL; i++)
                        __builtin_prefetch(from + i * stride + row * width, 0, 2);
                transpose_lines((const uint8_t *)from + row * width, stride, width, to + row * pitch, pitch);
            }
        for (; row < rows; row++)
            for (int i = 0; i < count; i++)
                memcpy(to + row * pitch + i * width, from + row * row_stride + i * stride, (size_t)width);
    }
}

/* Copy elements of any strides to dense rows, `pitch` bytes apart. */
static void gather(const Source *source, int rows, int64_t columns, char *to, ptrdiff_t pitch)
{
    switch (source->width) {
    case 1: gather_elements(source, 1, rows, columns, to, pitch); break;
    case 2: gather_elements(source, 2, rows, columns, to, pitch); break;
    case 4: gather_elements(source, 4, rows, columns, to, pitch); break;
    default: gather_elements(source, 8, rows, columns, to, pitch);
    }
}

/* A row of an NZ fractal has 32 bytes or 32 codes, so the loops below take that many at a time on every path. */
typedef uint16_t CodePairs __attribute__((vector_size(32)));
typedef uint8_t PackedCodes __attribute__((vector_size(16)));

INLINE void pack_row(const char *from, int bytes, char *to)
{
    int at = 0;
    for (CodePairs pairs; at + 16 <= bytes; at += 16) {
        memcpy(&pairs, from + 2 * at, 32);
        PackedCodes packed = __builtin_convertvector((pairs & 0x0F) | (pairs >> 4 & 0xF0), PackedCodes);
        memcpy(to + at, &packed, 16);
    }
    NOT_UNROLLED for (; at < bytes; at++)
        to[at] = (char)((from[2 * at] & 15) | (from[2 * at + 1] & 15) << 4);
}

INLINE void unpack_row(const char *from, int bytes, char *to)
{
    int at = 0;
    for (; at + VECTOR_BYTES / 2 <= bytes; at += VECTOR_BYTES / 2)
        unpack_nibbles((const uint8_t *)from + at, 0, (uint8_t *)to + 2 * at);
    for (; at < bytes; at++)
        to[2 * at] = from[at] & 15, to[2 * at + 1] = from[at] >> 4 & 15;
}

/* Copy dense rows. `bytes` counts those of the packed side. */
static void copy_rows(Repacking how, const char *from, ptrdiff_t from_stride, int rows, int bytes, char *to,
                      ptrdiff_t to_stride)
{
/* Short rows are those of one strip. On either side, what lies a little further on is needed soon. */
#define EACH_ROW(statement)                                                       \
    for (int row = 0; row < rows; row++, from += from_stride, to += to_stride) { \
        __builtin_prefetch((const void *)((uintptr_t)from + 256), 0, 2);          \
        __builtin_prefetch((const void *)((uintptr_t)to + 256), 0, 2);            \
        statement;                                                                \
    }
    if (how == PACK_NIBBLES)
        EACH_ROW(pack_row(from, bytes, to))
    else if (how == UNPACK_NIBBLES)
        EACH_ROW(unpack_row(from, bytes, to))
    else if (bytes == 32)
        EACH_ROW(memcpy(to, from, 32))
    else
        EACH_ROW(memcpy(to, from, (size_t)bytes))
#undef EACH_ROW
}
