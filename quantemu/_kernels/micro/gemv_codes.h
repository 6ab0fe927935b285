/* Reading integer weights in place. In ND and NZ alike, the contiguous axis is made of runs of 32 bytes. */

typedef enum { INT8_BYTES, INT4_BYTES, PACKED_INT4 } Storage;

enum { RUN = 32, K_MAJOR_STEP = 64 };

/* The weights that every tile of rows meets before the next are read. */
typedef struct {
    const uint8_t *first;
    ptrdiff_t stride, gap; /* bytes to the next line of the outer axis, and to the next run of the inner one */
    ptrdiff_t ahead;       /* bytes to the patch that is prefetched meanwhile */
    int columns, depth;
} Patch;

INLINE int64_t bytes_of(Storage storage, int64_t codes) { return storage == PACKED_INT4 ? codes >> 1 : codes; }
INLINE ptrdiff_t run_offset(size_t bytes, ptrdiff_t gap) { return (ptrdiff_t)(bytes / RUN) * gap + bytes % RUN; }

INLINE void prefetch_at(const void *base, ptrdiff_t offset)
{
    __builtin_prefetch((const void *)((uintptr_t)base + (uintptr_t)offset));
}

/* A byte for each of VECTOR_BYTES codes. Packed ones come twice: for their low nibbles, and then for their high. */
INLINE vi load_codes(Storage storage, const uint8_t *from, ptrdiff_t gap)
{
    return storage == PACKED_INT4 ? load_twice(from) : load_runs(from, gap);
}

INLINE int gemv_bias(Form form, Storage storage)
{
    return storage == INT8_BYTES ? weight_bias(form, 0) : LARGEST_INT4;
}

/* Turn codes into weights that have gemv_bias added. `places` says where in load_codes's result each lane was. */
INLINE vi as_weights(Form form, Storage storage, vi codes, vi places)
{
    if (storage == PACKED_INT4)
        codes = (vi)((vu)codes >> (vu)((places >= VECTOR_BYTES / 2) & 4));
    return (storage == INT8_BYTES ? codes : codes & 0x0F0F0F0F) ^ (int32_t)(0x01010101u * gemv_bias(form, storage));
}

INLINE vi lane_numbers(void)
{
    static const int32_t numbers[16] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    return load(numbers);
}
