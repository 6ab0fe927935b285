/* What the Cython drivers and the microkernels share: plain records, and one table of functions per code path. */
#ifndef QUANTEMU_KERNELS_H
#define QUANTEMU_KERNELS_H

#include <stddef.h>
#include <stdint.h>

enum {
    CACHE_LINE = 64,
    MR = 6,         /* the most rows of a register tile */
    PANEL = 64,     /* columns of a panel, and the row pitch of every tile in memory */
    BLOCK = 32,     /* products that the matrix unit sums at a time; k is padded with zeros to a multiple */
    FLOAT_KC = 128, /* the K block of every floating-point kernel; one BlockSum group */
    KC_BLOCKS = FLOAT_KC / BLOCK,
    MAX_KC = 512,   /* the most bytes of one line that any packed K block holds */
    SAFE_K = 65536, /* so many int8 products cannot overflow int32 */
    MX_RUN = 2048   /* the most elements that mx_quantize_run takes */
};

/* One matrix of codes. The fields are those of jobs.Operand. */
typedef struct {
    const uint8_t *data;
    int64_t start, outer_stride, inner_stride, block, block_stride;
    int bits, k_is_inner;
    int is_nibble, is_int4; /* a 4-bit dtype; and one whose sign must be extended */
} Matrix;

/* An array of up to four axes. Strides are in bytes, and 0 on an axis that broadcasts. */
typedef struct {
    char *data; /* NULL for an absent array */
    ptrdiff_t stride[4];
} Array;

/* ---- Integer sums ---- */

/* What packing finds of one group of a row. Only the Winograd kernel has a term. */
typedef struct {
    int32_t sum, term;
} RowSums;

typedef enum { ACCUMULATE_SUM, ACCUMULATE_BLOCK, ACCUMULATE_OFFSET, ACCUMULATE_CHAIN } AccumulationKind;

/* How one group's exact sums join a tile's running state. The arrays have PANEL entries. */
typedef struct {
    AccumulationKind kind;
    int first;             /* SUM: the state holds nothing yet */
    float row_scales[MR];  /* BLOCK */
    const float *scales;   /* OFFSET, CHAIN */
    const float *offsets;  /* OFFSET */
    const int32_t *shifts; /* CHAIN; may be NULL */
    int saturate;          /* CHAIN */
    int wide;              /* CHAIN, in accumulate_chain alone: as jobs.SplitSum has it */
    int in_range;          /* CHAIN: there are no shifts, and no term can be NaN or overflow float16 */
} Accumulation;

/* One segment of an M block's packed rows, which starts at `k`, and each row's sum over it. */
typedef struct {
    const char *packed;
    const RowSums *sums;
    int count, length;
    int64_t k, whole_k;
} GemvRows;

/* ---- Floating-point sums ---- */

typedef enum { TRUNCATING, FP32_SUM, ROUNDED } Accumulator;

/* A small float format.

   A magnitude's "logarithm" is one byte: five bits of exponent above `log_exponent`, and three of fraction. Zero has 0,
   and 1 to 7 stand for any values that are too tiny for that. With e and i the code's bits 3 to 6 and 0 to 2, and
   j = i ^ log_flips[e], it is log_starts[e] + j + log_changes[j], where the last is 0 if j has its top bit set.
   For E4M3 it is simply the magnitude's code c, plus log_changes[min(c, 8)]. */
typedef struct {
    float values[256];
    uint16_t tagged[256];         /* each code's bfloat16; its two lowest bits count the fraction bits in use */
    uint8_t bytes[2][128];        /* the low and the high bytes of `tagged` */
    uint8_t byte_changes[2][128]; /* each of those, xor the one sixteen before */
    int8_t integers[16];          /* a 4-bit format's values, in units of 2^unit_exponent */
    int8_t log_flips[16], log_starts[16], log_changes[16];
    int8_t log_offsets[16]; /* by min(logarithm, 8): 64, plus what makes a tiny value's logarithm true; 0 for zero */
    int32_t unit_exponent;  /* of the smallest value */
    int32_t log_exponent, largest_log, is_e4m3;
    int32_t sign_shift; /* from a code's sign to the top of a byte */
} CodeTable;

typedef struct {
    Accumulator accumulator;
    int bits; /* the truncating accumulator's width, and 24 for the others */
    const CodeTable *a, *b;
} Cube;

/* FLOAT_KC elements of one row of the left matrix, packed for the kernel in use. */
typedef struct {
    float units[KC_BLOCKS];
    int32_t sums[KC_BLOCKS]; /* of an FP4 block's integers */
    float lifts[KC_BLOCKS];  /* these two, and `fixed`, are explained in micro/fp8_rows.h */
    uint8_t depths[KC_BLOCKS];
    uint8_t scales[KC_BLOCKS];
    uint8_t needs_fallback; /* holds values or scales that only the fallback kernel handles */
    uint8_t padding[7];
    union {
        float scaled[FLOAT_KC];
        char fp4[2 * FLOAT_KC];
        struct {
            int16_t integers[FLOAT_KC];
            int8_t room[FLOAT_KC];
            uint8_t gaps[FLOAT_KC];
        } fixed;
    } as;
    uint8_t codes[FLOAT_KC];
} PackedRow;

/* ---- The table of GEMM kernels ---- */

/* The narrowest kind that both operands fit. An int8 row that is split into halves counts as int4. */
typedef enum { INT8_OPERANDS, INT4_OPERANDS, FP8_OPERANDS, FP4_OPERANDS } Operands;

/* What the choice of a kernel for one M block depends on. */
typedef struct {
    Operands operands;
    int is_whole;    /* the sum is one over all of k */
    int64_t segment; /* how much of k a GEMV kernel would sum at a time; 0 if the kind of sum rules those out */
    const Cube *cube;
    const Matrix *a, *b;
    int64_t first_row, rows, k; /* a row that is split into halves counts as two */
} GemmShape;

/* Pack one K block of a row, and write each group's sums `sums_stride` apart. A split row packs as two, hi then lo. */
typedef void PackIntegerRow(const Matrix *, int64_t row, int64_t k, int count, int group, int split, char *packed,
                            RowSums *, ptrdiff_t sums_stride);
typedef void PackIntegerPanel(const Matrix *, int64_t column, int columns, int64_t k, int count, void *panel);
/* Multiply up to `mr` packed rows of `padded` elements by a panel, over `count` of k starting at `from`, and
   accumulate the sums in `state`. The RowSums are each row's own over that range. */
typedef void IntegerTile(const char *packed, int padded, const RowSums *, int rows, const void *panel, int columns,
                         int from, int count, const Accumulation *, void *state);
/* Set `state` to a segment's sums with weights that are read in place. Each panel's start `panel_pitch` further. */
typedef void IntegerGemv(const GemvRows *, const Matrix *, int64_t column, int columns, int32_t *state,
                         ptrdiff_t panel_pitch);

/* Pack a row whose codes and scales are in place. It may set `needs_fallback`. */
typedef void PackFloatRow(const Cube *, int blocks, PackedRow *);
/* Pack a panel whose codes and scales have been fetched, and return whether it needs the fallback kernel. */
typedef int PackFloatPanel(const Cube *, int blocks, void *panel);
/* Add the blocks of up to MR rows and the first micro-panels of a panel to running sums. */
typedef void FloatTile(const Cube *, const PackedRow *, int rows, void *panel, int micro_panels, int blocks,
                       float *state);

/* One way to multiply. It has the functions of either `integer` or `floats`. */
typedef struct {
    const char *name;
    int (*applies)(const GemmShape *); /* whether it can compute this at all */
    int (*pays)(const GemmShape *);    /* whether it then beats the later entries; NULL if it always does */
    int mr, nr, kc;
    int span_rows;     /* up to this many rows, a task takes several panels, unless B is k-major ND */
    size_t panel_size; /* of a packed K block of a panel, with room to work in */
    struct {
        int width; /* bytes of a packed element of a row */
        PackIntegerRow *pack_a;
        PackIntegerPanel *pack_b;
        IntegerTile *tile;
        IntegerGemv *gemv; /* NULL, or in place of `pack_b` and `tile` */
    } integer;
    struct {
        PackFloatRow *pack_a;
        PackFloatPanel *pack_b;
        FloatTile *tile;
    } floats;
} GemmKernel;

/* ---- The epilogue ---- */

typedef enum {
    MULTIPLY, ADD, DIVIDE, DIVIDE_INTO, MINIMUM, MAXIMUM, SILU, SIGMOID, GATE, GELU, ROUND_FLOAT16, ROUND_BFLOAT16
} Op;

typedef struct {
    Op op;
    Array values, factor; /* a value's last stride is 0 or 4 */
    int64_t tile_rows, tile_columns;
} Step;

typedef enum { FLOAT32, FLOAT16, BFLOAT16, INTEGER, SMALL_FLOAT, BY_TABLE, REQUANTIZED, RAW } Encoding;
typedef enum { NEAREST_EVEN, NEAREST_AWAY, DOWN, UP, TOWARD_ZERO } Rounding;

typedef struct {
    Encoding encoding;
    Rounding rounding;
    int bits;
    int nan_to_zero, saturate;       /* FLOAT32, FLOAT16, BFLOAT16 */
    float lowest, largest;           /* INTEGER, SMALL_FLOAT */
    int fraction_bits, min_exponent; /* SMALL_FLOAT */
    float nan;                       /* SMALL_FLOAT, BY_TABLE: what is encoded in place of a NaN */
    const uint8_t *table;            /* BY_TABLE: the code for each value of a float32's top 13 bits */
    const int32_t *offsets, *is_signed; /* REQUANTIZED: PANEL entries each */
} Store;

typedef enum { FLOOR, CEILING, CARRY } ScaleRule;

typedef struct {
    ScaleRule rule;
    int emax, subnormal_carry, carry, truncate_amax;
    float inverse_limit, lowest_amax, flush_below;
} MxRule;

/* Rows in a caller's array: float32, float16, bfloat16, int32 or int8 (INTEGER), or one-byte codes (BY_TABLE). */
typedef struct {
    const char *data;
    ptrdiff_t row_stride, column_stride;
    int width; /* of an element, in bytes */
    Encoding encoding;
    const float *values; /* BY_TABLE: of each of the 256 bytes */
} Source;

typedef enum { SAME_WIDTH, PACK_NIBBLES, UNPACK_NIBBLES } Repacking;

struct Prefetch;

/* One code path. Scratch memory, panels and tiles are aligned to 64 bytes. Each function is described where it is
   defined, under micro/. */
typedef struct {
    const char *name;
    const GemmKernel *const *gemm; /* the preferred first; ends with NULL */

    void (*accumulate_chain)(const int32_t *sums, int rows, const Accumulation *, float *state);
    void (*add_to_corrections)(const int32_t *weight_sums, const float *scales, double *totals);
    void (*join_halves)(float *state, int rows, const float *offsets);
    void (*finish_integers)(void *tile, int rows, const int32_t *bias, const int32_t *shifts, int to_float);

    void (*read_float_row)(const Matrix *, int64_t row, int64_t k, int count, const uint8_t *scales, PackedRow *);
    void (*fetch_float_panel)(const Matrix *, int64_t column, int columns, int64_t k, int count, void *panel);
    void (*rescale_weights)(const CodeTable *, const float *scales, Encoding, int blocks, void *panel);
    void (*fetch_panel_scales)(const char *first, const Array *, int columns, int blocks, void *panel);
    void (*pack_float_panel)(const GemmKernel *, const Cube *, int blocks, struct Prefetch *, void *panel);
    int (*float_tiles)(const GemmKernel *, const Cube *, const PackedRow *, int rows, void *panel, int columns,
                       int blocks, int in_range, float *state);
    void (*accumulate_block)(const float *sums, int rows, const float *row_scales, float *state);

    void (*gather)(const Source *, int rows, int64_t columns, char *to, ptrdiff_t pitch);
    void (*copy_rows)(Repacking, const char *from, ptrdiff_t, int rows, int bytes, char *to, ptrdiff_t);
    void (*load_tile)(const Source *, int rows, int columns, float *tile);
    void (*apply_step)(const Step *, int64_t problem, int64_t row, int64_t column, int rows, int columns,
                       float *tile);
    void (*store_tile)(const Store *, const float *tile, int rows, int columns, char *out, ptrdiff_t row_stride);
    void (*widen_extremes)(const float *values, int count, int32_t *ranks);
    void (*mx_scale_run)(const MxRule *, Rounding, float *values, int blocks, int block, uint8_t *scales);
    void (*mx_quantize_columns)(const MxRule *, const Store *, const Source *, int rows, int columns, char *out,
                                ptrdiff_t row_stride, uint8_t *scales);

    double (*peak_loop)(int integers, int64_t rounds);
} Kernels;

/* Of the paths that this build has and this CPU runs, slowest first, the one at `index`; NULL after the last. */
const Kernels *quantemu_usable_path(int index);

#endif
