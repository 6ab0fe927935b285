/* The integer kernels for few rows. Packing the weights would cost about as much as multiplying them, so they are read
   in place, one small patch after another, while a later patch is prefetched. Rows are packed whole. */
#include "gemv_codes.h"
#include "gemv_k_major.h"
#include "gemv_n_major.h"

enum {
    GEMV_ROWS = 32,         /* packed rows; above this, packing the weights pays */
    CACHED_ROWS = 24 << 10, /* bytes of the rows that stay in the first cache while weights pass through it */
    DEEPEST_K_MAJOR = 4096, /* so much of k fits the 16-bit sums of int4 products */
    DEEPEST_N_MAJOR = 256,
    PATCH_BYTES = DEEPEST_K_MAJOR /* twice that where the weights are read as many streams */
};

#define UNIT(k_major) ((k_major) ? 4 : PANEL) /* the columns of a tile */

/* Store each `period` elements as the even ones and then the odd, which is how a tile gets the weights. */
INLINE void put_gemv_row(Form form, int period, const int8_t *restrict values, int count, char *restrict packed)
{
    for (int first = 0; first < count; first += period)
        for (int i = 0; i < period / 2; i++)
            UNROLLED for (int odd = 0; odd < 2; odd++) {
                if (form == PAIRS)
                    ((int16_t *)packed)[first + odd * period / 2 + i] = values[first + 2 * i + odd];
                else
                    packed[first + odd * period / 2 + i] = (char)values[first + 2 * i + odd];
            }
}

INLINE void pack_gemv_row(Form form, int period, const Matrix *matrix, int64_t row, int64_t k, int length, int split,
                          char *packed, RowSums *sums)
{
    int8_t halves[2][MAX_KC];
    memset(sums, 0, (size_t)(1 + split) * sizeof *sums);
    for (int done = 0; done < length; done += MAX_KC) {
        int count = least(MAX_KC, length - done);
        read_line(matrix, row, k + done, count, (uint8_t *)halves[split]);
        if (split)
            split_halves(halves[0], halves[1], count);
        for (int half = 0; half <= split; half++) {
            put_gemv_row(form, period, halves[half], count, packed + (half * length + done) * WIDTH_OF(form));
            sums[half].sum += row_sum(halves[half], count);
        }
    }
}

/* How much of k a patch has. Each row of an n-major ND matrix, or strip of a k-major NZ one, is a stream to read.
   Streams that lie a multiple of 4096 bytes apart share one set of the first cache, which holds eight. */
INLINE int patch_depth(Form form, Storage storage, const int k_major, const Matrix *matrix, int rows)
{
    int stride = (int)(bytes_of(storage, k_major ? matrix->block_stride : matrix->outer_stride) & 4095) | 4096;
    int sets = 4096 / (stride & -stride);
    if (!k_major)
        return matrix->block ? DEEPEST_N_MAJOR : 8 * (rows <= 2 ? least(most(sets / 2, 1), 4) : least(sets, 8));
    if (matrix->block)
        return (rows <= 4 ? 4 : 8 * least(sets, 2)) * (int)matrix->block;
    return least(DEEPEST_K_MAJOR, round_up(CACHED_ROWS / WIDTH_OF(form) / rows, K_MAJOR_STEP));
}

/* Where the codes from this column and k on are, counted from the matrix's first. */
INLINE ptrdiff_t patch_offset(Storage storage, const int k_major, const Patch *patch, int64_t column, int64_t k)
{
    return (k_major ? column : k) * patch->stride + run_offset(bytes_of(storage, k_major ? k : column), patch->gap);
}

/* Copy the rows of an n-major patch, which have fewer `bytes` than a tile reads, and pad them. */
NOINLINE void pad_patch(const Patch *patch, const uint8_t *from, int bytes, uint8_t *copy)
{
    memset(copy, 0, (size_t)patch->depth * PANEL);
    for (int k = 0; k < patch->depth; k++)
        for (int at = 0; at < bytes; at += RUN)
            memcpy(copy + k * PANEL + at, from + k * patch->stride + at / RUN * patch->gap,
                   (size_t)least(RUN, bytes - at));
}

/* Add the products of all the rows with a patch, whose first column is `column` of the state. */
INLINE void multiply_patch(Form form, Storage storage, const int k_major, const GemvRows *rows, int k, int tallest,
                           const Patch *patch, unsigned column, int32_t *state, ptrdiff_t panel_pitch)
{
    const ptrdiff_t pitch = rows->length * WIDTH_OF(form);
    for (int row = 0; row < rows->count; row += tallest) {
        const char *packed = rows->packed + row * pitch + k * WIDTH_OF(form);
        Patch part = *patch;
#define CALL(height)                                                                                           \
    for (unsigned at = column; (k_major || height <= N_MAJOR_MR) && part.columns > 0; at += UNIT(k_major)) {   \
        int32_t *sums = state + at / PANEL * panel_pitch + row * PANEL + at % PANEL;                           \
        if (k_major)                                                                                           \
            k_major_tile(form, storage, height, packed, pitch, &part, sums);                                   \
        else                                                                                                   \
            n_major_tile(form, storage, height, packed, pitch, &part, sums);                                   \
        part.first += patch_offset(storage, k_major, &part, UNIT(k_major), 0), part.columns -= UNIT(k_major); \
    }
        FOR_TILE_HEIGHT(least(tallest, rows->count - row), CALL)
#undef CALL
    }
}

INLINE void gemv(Form form, Storage storage, const int k_major, const GemvRows *rows, const Matrix *matrix,
                 int64_t first_column, int columns, int32_t *state, ptrdiff_t panel_pitch)
{
    const int count = rows->count, length = rows->length, mr = k_major ? MR : N_MAJOR_MR;
    const int tiles = (count + mr - 1) / mr, tallest = (count + tiles - 1) / tiles;
    const int depth = least(length, patch_depth(form, storage, k_major, matrix, count));
    const int bytes = PATCH_BYTES << (k_major == (matrix->block != 0)), column_bytes = (int)bytes_of(storage, depth);
    const int width = round_up(bytes / column_bytes, UNIT(k_major));
    /* Patches go across the columns, and then on along k; if one has all of k, on to the next task's columns.
       The prefetching is `lead` columns further on that way. */
    const int lead = round_up(2 * bytes / column_bytes, width);
    const int across = depth < rows->whole_k ? round_up(columns, width) : INT32_MAX;
    Patch whole = {matrix->data + bytes_of(storage, matrix->start), bytes_of(storage, matrix->outer_stride),
                   matrix->block ? bytes_of(storage, matrix->block_stride) : RUN};
    whole.first += patch_offset(storage, k_major, &whole, first_column, rows->k);
    uint8_t copy[DEEPEST_N_MAJOR * PANEL];

    for (int panel = 0; panel * PANEL < columns; panel++)
        for (int r = 0; r < count; r++) {
            vi start = splat(-gemv_bias(form, storage) * rows->sums[r].sum);
            for (int at = 0; at < PANEL; at += LANES)
                store(state + panel * panel_pitch + r * PANEL + at, start);
        }

    for (int k = 0; k < length; k += depth)
        for (int column = 0, taken; column < columns; column += taken) {
            Patch patch = whole;
            ptrdiff_t offset = patch_offset(storage, k_major, &whole, column, k);
            int next = column + lead;
            patch.first += offset;
            patch.ahead = patch_offset(storage, k_major, &whole, next % across, k + next / across * depth) - offset;
            patch.depth = least(depth, length - k);
            taken = least(width, columns - column);
            if (!k_major && taken < PANEL) {
                pad_patch(&patch, patch.first, storage == PACKED_INT4 ? (taken + 1) / 2 : taken, copy);
                patch = (Patch){copy, PANEL, RUN, .depth = patch.depth};
            } else if (!k_major) {
                taken -= taken % PANEL;
            }
            patch.columns = taken;
            multiply_patch(form, storage, k_major, rows, k, tallest, &patch, column, state, panel_pitch);
        }

    for (int panel = 0; !k_major && panel * PANEL < columns; panel++)
        for (int r = 0; r < count; r++)
            order_columns(storage, state + panel * panel_pitch + r * PANEL);
}

INLINE int suits_gemv(Form form, Storage storage, int k_major, const GemmShape *shape)
{
    const Matrix *b = shape->b;
    const int step = k_major ? K_MAJOR_STEP : BLOCK;
    if (!(form == NIBBLES ? is_int4(shape) : is_integer(shape)) || shape->rows > GEMV_ROWS || b->k_is_inner != k_major)
        return 0;
    if (!shape->segment || shape->segment > SAFE_K || shape->segment % step || shape->k % step || b->inner_stride != 1)
        return 0;
    if (b->block && (b->block * b->bits != 8 * RUN || b->outer_stride != b->block))
        return 0;
    if (b->bits == 4)
        return storage == PACKED_INT4 && (b->start | b->outer_stride | b->block_stride) % 2 == 0;
    return storage == (b->is_nibble ? INT4_BYTES : INT8_BYTES);
}

/* Rows of plain weights that lie a multiple of 1,024 elements apart share their cache sets, so an n-major patch is
   evicted between its passes. Beyond a few rows, packing them is faster. */
static int keeps_patch_cached(const GemmShape *shape)
{
    const Matrix *b = shape->b;
    return b->k_is_inner || b->block || b->outer_stride % 1024 || shape->rows <= 8;
}

#define GEMV_KERNEL(id, form, storage, k_major, period)                                                           \
    static int id##_applies(const GemmShape *shape) { return suits_gemv(form, storage, k_major, shape); }         \
    static void id##_pack_a(const Matrix *matrix, int64_t row, int64_t k, int count, int group, int split,        \
                            char *packed, RowSums *sums, ptrdiff_t sums_stride)                                   \
    {                                                                                                             \
        pack_gemv_row(form, period, matrix, row, k, count, split, packed, sums);                                  \
    }                                                                                                             \
    static void id##_run(const GemvRows *rows, const Matrix *matrix, int64_t column, int columns, int32_t *state, \
                         ptrdiff_t panel_pitch)                                                                   \
    {                                                                                                             \
        gemv(form, storage, k_major, rows, matrix, column, columns, state, panel_pitch);                          \
    }                                                                                                             \
    static const GemmKernel id = {                                                                                \
        .name = #id, .applies = id##_applies, .pays = storage == INT8_BYTES ? keeps_patch_cached : NULL,          \
        .mr = k_major ? MR : N_MAJOR_MR, .nr = UNIT(k_major),                                                     \
        .kc = SAFE_K, .integer = {.width = WIDTH_OF(form), .pack_a = id##_pack_a, .gemv = id##_run}}

GEMV_KERNEL(int8_gemv_k_major, INT8_FORM, INT8_BYTES, 1, 2);
GEMV_KERNEL(int8_gemv_n_major, INT8_FORM, INT8_BYTES, 0, INT8_FORM == PAIRS ? 4 : 2);

#if defined(BYTE_DOT) || defined(NIBBLE_DOT)
GEMV_KERNEL(int4_gemv_k_major, INT4_FORM, INT4_BYTES, 1, 2);
GEMV_KERNEL(int4_gemv_n_major, INT4_FORM, INT4_BYTES, 0, 2);
GEMV_KERNEL(packed_gemv_k_major, INT4_FORM, PACKED_INT4, 1, VECTOR_BYTES);
GEMV_KERNEL(packed_gemv_n_major, INT4_FORM, PACKED_INT4, 0, 2);
#define INT4_GEMV_KERNELS &int4_gemv_k_major, &int4_gemv_n_major, &packed_gemv_k_major, &packed_gemv_n_major,
#else
#define INT4_GEMV_KERNELS
#endif
