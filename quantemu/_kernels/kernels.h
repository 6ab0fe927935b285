/* What the Cython drivers and the microkernels share: plain records, and one table of functions per code path. */
#ifndef QUANTEMU_KERNELS_H
#define QUANTEMU_KERNELS_H

#include <stddef.h>
#include <stdint.h>

enum {
    CACHE_LINE = 64,
    TILE_ROWS = 6,     /* the most rows of a register tile */
    PANEL = 64,        /* columns of a panel, and the row pitch of every tile in memory */
    BLOCK = 32,        /* products that the matrix unit sums at a time; k is padded with zeros to a multiple */
    FLOAT_CHUNK = 128, /* how much of k a floating-point panel holds; one BlockSum group */
    CHUNK_BLOCKS = FLOAT_CHUNK / BLOCK,
    MAX_CHUNK = 512,   /* the most bytes of one line that any panel holds */
    MX_RUN = 2048      /* the most elements that mx_quantize_run takes */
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

/* How a product's operands are packed and multiplied. The last two need both, once split, to be int4. A path
   without the method of micro/crossed.h takes them alike. */
typedef enum { WIDE_OPERANDS, NARROW_OPERANDS, CROSSED_OPERANDS, PACKINGS } Packing;

/* What packing finds of one group of a row. Only crossed operands have a term. */
typedef struct {
    int32_t sum, term;
} RowSums;

typedef enum { FOLD_ADD, FOLD_BLOCK, FOLD_OFFSET, FOLD_SPLIT } FoldKind;

/* How one group's exact sums join a tile's running state. The arrays have PANEL entries. */
typedef struct {
    FoldKind kind;
    int first;                   /* ADD: the state holds nothing yet */
    float row_scales[TILE_ROWS]; /* BLOCK */
    const float *scales;         /* OFFSET, SPLIT */
    const float *offsets;        /* OFFSET */
    const int32_t *shifts;       /* SPLIT; may be NULL */
    int saturate;                /* SPLIT */
    int wide;                    /* SPLIT, in fold_split alone: as jobs.SplitSum has it */
    int moderate;                /* SPLIT: there are no shifts, and no term can be NaN or overflow float16 */
} Fold;

/* A whole band of packed int8 rows, and their sums over each chunk. k is whole blocks; for thin_product, of 64. */
typedef struct {
    const char *packed;
    const RowSums *sums;
    int count, k;
} ThinRows;

/* ---- Floating-point sums ---- */

typedef enum { TRUNCATING, FP32_SUM, ROUNDED } Accumulator;

/* A small float format. */
typedef struct {
    float values[256];
    uint16_t tagged[256];         /* each code's bfloat16; its two lowest bits count the fraction bits in use */
    uint8_t bytes[2][128];        /* the low and the high bytes of `tagged` */
    uint8_t byte_changes[2][128]; /* each of those, xor the one sixteen before */
    int8_t integers[16];          /* a 4-bit format's values, in units of 2^unit_exponent */
    int32_t unit_exponent;
} CodeTable;

typedef struct {
    Accumulator accumulator;
    int bits;   /* the truncating accumulator's width, and 24 for the others */
    int narrow; /* both formats have 4 bits, so a block's sum always fits float32 */
    const CodeTable *a, *b;
} Cube;

/* FLOAT_CHUNK elements of one row of the left matrix, prepared for the accumulator in use. */
typedef struct {
    float units[CHUNK_BLOCKS];
    int32_t sums[CHUNK_BLOCKS]; /* of a narrow block's integers */
    uint8_t scales[CHUNK_BLOCKS];
    uint8_t wild; /* holds values or scales that only the careful kernel handles */
    uint8_t padding[27];
    union {
        float scaled[FLOAT_CHUNK];
        char narrow[2 * FLOAT_CHUNK];
        struct {
            int16_t integers[FLOAT_CHUNK];
            int8_t room[FLOAT_CHUNK];
        } fixed;
    } as;
    uint8_t codes[FLOAT_CHUNK];
} RowChunk;

/* ---- Steps and stores ---- */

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

/* Rows of float32, float16, bfloat16 or int32 (INTEGER) in a caller's array. */
typedef struct {
    const char *data;
    ptrdiff_t row_stride, column_stride;
    Encoding encoding;
} Source;

/* One code path. Scratch memory, panels and tiles are aligned to 64 bytes. Each function is described where it is
   defined, under micro/. */
typedef struct {
    const char *name;
    int integer_bytes[PACKINGS], integer_rows[PACKINGS]; /* the width of a packed element; a tile's height */
    int stream_rows;                                     /* the most that stream_product takes */
    size_t panel_size;

    void (*pack_integer_row)(Packing, const Matrix *, int64_t row, int64_t k, int count, int group, int split,
                             char *packed, RowSums *, ptrdiff_t sums_stride);
    void (*pack_integer_panel)(Packing, const Matrix *, int64_t column, int columns, int64_t k, int count, void *panel);
    void (*integer_tile)(Packing, const char *packed, int padded, const RowSums *, int rows, const void *panel,
                         int columns, int from, int count, const Fold *, void *state);
    void (*pack_thin_row)(const Matrix *, int64_t row, int64_t k, int count, char *packed, RowSums *);
    void (*thin_product)(const ThinRows *, const uint8_t *weights, ptrdiff_t stride, int columns, int32_t *state);
    void (*stream_product)(const ThinRows *, const Matrix *, int64_t column, int panels, int32_t *state);
    void (*fold_split)(const int32_t *sums, int rows, const Fold *, float *state);
    void (*join_halves)(const float *state, int rows, float *tile);
    void (*finish_integers)(void *tile, int rows, const int32_t *bias, const int32_t *shifts, int to_float);

    void (*pack_float_row)(const Cube *, const Matrix *, int64_t row, int64_t k, int count, const uint8_t *scales,
                           RowChunk *);
    void (*fetch_float_panel)(const Matrix *, int64_t column, int columns, int64_t k, int count, void *panel);
    void (*rescale_weights)(const CodeTable *, const float *scales, Encoding, int blocks, void *panel);
    void (*prepare_float_panel)(const Cube *, const uint8_t *scales, int blocks, void *panel);
    int (*float_tile)(const Cube *, const RowChunk *, int rows, const void *panel, int columns, int blocks, int tame,
                      float *state);
    void (*fold_block)(const float *sums, int rows, const float *row_scales, float *state);

    void (*load_tile)(const Source *, int rows, int columns, float *tile);
    void (*apply_step)(const Step *, int64_t problem, int64_t row, int64_t column, int rows, int columns,
                       float *tile);
    void (*store_tile)(const Store *, const float *tile, int rows, int columns, char *out, ptrdiff_t row_stride);
    void (*widen_extremes)(const float *tile, int rows, int columns, int32_t *highest, int32_t *lowest);
    void (*finish_extremes)(const int32_t *highest, const int32_t *lowest, int32_t *result);
    void (*mx_scale_run)(const MxRule *, Rounding, float *values, int blocks, int block, uint8_t *scales);
    void (*mx_quantize_columns)(const MxRule *, const Store *, const Source *, int rows, int columns, char *out,
                                ptrdiff_t row_stride, uint8_t *scales);

    double (*peak_loop)(int integers, int64_t rounds);
} Kernels;

/* Fill `paths` with those that this build has and this CPU runs, slowest first, and return their number. */
enum { MAX_PATHS = 4 };
int quantemu_usable_paths(const Kernels *paths[MAX_PATHS]);

/* Whether this CPU is faster with CROSSED_OPERANDS. */
int quantemu_has_spare_adders(void);

#endif
