/* A panel of small floats, and the pieces of decoding that every accumulator uses. */

enum { VALUE_BITS = 0xFFF0, FRACTION_TAG = 3, NAN_SCALE = 255, UNIT_SCALE = 127 };

enum { MOST_DEEP = 64 };

typedef struct {
    uint8_t block, vector, position; /* the last is among a PackedRow's integers */
} Deep;

/* A panel for the truncating FP8 kernels; logs.h and fp8_truncating.h explain the fields. */
typedef struct {
    vi integers[MICRO_PANELS][KC_BLOCKS][BLOCK_PAIRS][TILE_VECTORS];
    vf units[KC_BLOCKS][PANEL_VECTORS]; /* 0 for a column of zeros */
    vi tops[KC_BLOCKS][PANEL_VECTORS];  /* as in `logs` */
    int8_t depths[KC_BLOCKS][PANEL_VECTORS][BLOCK];
    vi logs[KC_BLOCKS][PANEL_VECTORS][BLOCK_QUADS];
    uint8_t is_decoded[KC_BLOCKS][PANEL_VECTORS];
    int deep_count;
    Deep deep[MOST_DEEP];
    vf deep_values[MOST_DEEP];                          /* in the columns' units */
    vu16 values[KC_BLOCKS][PANEL_VECTORS][BLOCK_PAIRS]; /* decoded when first needed */
} LogPanel;

/* One block of one micro-panel of a 4-bit format, as small integers. */
typedef struct {
    vi integers[BLOCK_QUADS * WIDTH_OF(INT4_FORM)][TILE_VECTORS];
    vf units[TILE_VECTORS];
} Fp4Block;

typedef struct {
    union {
        vf scaled[MICRO_PANELS][FLOAT_KC][TILE_VECTORS];
        LogPanel logs;
        Fp4Block fp4[MICRO_PANELS][KC_BLOCKS];
        uint8_t staging[PANEL * MAX_KC];
    } as;
    vi quads[FLOAT_KC / 4 * PANEL_VECTORS];
    uint8_t scales[PANEL][KC_BLOCKS];
    int needs_fallback;
    Prefetch *ahead; /* a kernel gives it a turn for each block of a vector, where it spends most of its time */
} FloatPanel;

enum { FLOAT_SPAN_ROWS = 24 };

#define FOR_VECTORS(b, vector)       \
    for (int b = 0; b < blocks; b++) \
        NOT_UNROLLED for (int vector = 0; vector < PANEL_VECTORS; vector++)

#define FLOAT_KERNEL(id, rows, ...)                                                                                \
    static const GemmKernel id = {.name = #id, .mr = rows, .nr = NR, .kc = FLOAT_KC, .span_rows = FLOAT_SPAN_ROWS, \
                                  .panel_size = sizeof(FloatPanel), __VA_ARGS__}

/* An M block's rows are too many for the nearer caches, so a tile asks for the bytes that the next one will use. */
INLINE void prefetch_rows(const PackedRow *rows, size_t used)
{
    for (size_t at = 0; at < used; at += CACHE_LINE)
        UNROLLED for (int r = 0; r < MR; r++)
            __builtin_prefetch((const void *)((uintptr_t)rows + r * sizeof *rows + at));
}

static void fetch_float_panel(const Matrix *matrix, int64_t column, int columns, int64_t k, int count, void *memory)
{
    FloatPanel *panel = memory;
    fetch_panel(matrix, column, columns, k, count, CODES, panel->as.staging, panel->quads);
}

/* Copy a K block's MX scales, of which `first` is the first; NULL gives scales of 1. */
static void fetch_panel_scales(const char *first, const Array *scales, int columns, int blocks, void *memory)
{
    FloatPanel *panel = memory;
    const ptrdiff_t across = scales->stride[1], pairs = scales->stride[2], slots = scales->stride[3];
    int is_whole = first && columns == PANEL && blocks > 2 && slots == 1;
    if (is_whole && across == 2) {
        UNROLLED for (int at = 0; at < PANEL; at += LANES)
            store(panel->scales[at], load16(first + 2 * at) | (vi)((vu)load16(first + pairs + 2 * at) << 16));
        UNROLLED for (int line = 0; line < 4; line++) /* the next K block's */
            __builtin_prefetch((const void *)((uintptr_t)first + (2 + line / 2) * pairs + line % 2 * CACHE_LINE));
    } else if (is_whole && pairs == 2) {
        for (int column = 0; column < PANEL; column++)
            memcpy(panel->scales[column], first + column * across, KC_BLOCKS);
    } else {
        memset(panel->scales, UNIT_SCALE, sizeof panel->scales);
        for (int column = 0; first && column < columns; column++)
            for (int block = 0; block < blocks; block++)
                panel->scales[column][block] = (uint8_t)first[column * across + block / 2 * pairs + block % 2 * slots];
    }
}

INLINE vi column_scales(const FloatPanel *panel, int block, int vector)
{
    return load(panel->scales[vector * LANES]) >> 8 * block & 0xFF;
}

/* The first of a block's quads for one vector of columns; the rest follow TILE_VECTORS apart. */
INLINE vi *quads_of(FloatPanel *panel, int blocks, int block, unsigned vector)
{
    return panel->quads + (vector / TILE_VECTORS * blocks + block) * BLOCK_QUADS * TILE_VECTORS + vector % TILE_VECTORS;
}

/* Decode the even bytes and the odd to tagged bfloat16. */
INLINE void decode(const CodeTable *table, vi codes, vu16 *even, vu16 *odd)
{
    uint16_t in_place_of_minus_zero = table->tagged[0x80];
    look_up_magnitudes(table, codes, even, odd);
    *even |= (vu16)codes << 8 & 0x8000;
    *odd |= (vu16)codes & 0x8000;
    if (in_place_of_minus_zero & 0x7FFF) { /* HiFloat8 keeps its NaN there */
        *even |= (vu16)(*even == 0x8000) & in_place_of_minus_zero;
        *odd |= (vu16)(*odd == 0x8000) & in_place_of_minus_zero;
    }
}

/* Decode a block of one vector of columns to pairs. */
INLINE void decode_block(const CodeTable *table, const vi *quads, vu16 pairs[restrict BLOCK_PAIRS])
{
    for (int q = 0; q < BLOCK_QUADS; q++)
        decode(table, quads[q * TILE_VECTORS], &pairs[q], &pairs[BLOCK_QUADS + q]);
}

INLINE vf low_value(vu16 pair) { return (vf)((vu)pair << 16); }
INLINE vf high_value(vu16 pair) { return (vf)((vu)pair & 0xFFFF0000); }

/* Element k of a block of pairs whose tags are cleared. */
INLINE vf value_at(const vu16 *pairs, int k)
{
    return pair_position(k) % 2 ? high_value(pairs[pair_position(k) / 2]) : low_value(pairs[pair_position(k) / 2]);
}

INLINE void decode_values(const CodeTable *table, const vi *quads, vu16 pairs[restrict BLOCK_PAIRS])
{
    decode_block(table, quads, pairs);
    for (int step = 0; step < BLOCK_PAIRS; step++)
        pairs[step] &= VALUE_BITS;
}

/* Turn the panel's codes into those of e4m3(T(value * scale)), with NaN above 464. `scales` is [block][PANEL]. */
static void rescale_weights(const CodeTable *table, const float *scales, Encoding type, int blocks, void *memory)
{
    static const Store e4m3 = {.bits = 8, .largest = 448, .fraction_bits = 3, .min_exponent = -6};
    FloatPanel *panel = memory;
    for (int block = 0; block < blocks; block++)
        for (int vector = 0; vector < PANEL_VECTORS; vector++) {
            vi *quads = quads_of(panel, blocks, block, vector);
            vf scale = (vf)load(scales + block * PANEL + vector * LANES);
            vu16 pairs[BLOCK_PAIRS];
            decode_values(table, quads, pairs);
            for (int q = 0; q < BLOCK_QUADS; q++) {
                vu codes = {0};
                UNROLLED for (int i = 0; i < 4; i++) {
                    vf product = bounded(value_at(pairs, 4 * q + i) * scale, EXPONENT, EXPONENT);
                    product = type == FLOAT16 ? round_to_float16(product) : (vf)round_to_bfloat16((vi)product);
                    vi overflows = ((vi)product & MAGNITUDE) > bits_of(464);
                    codes |= (vu)(encode_small_float(product, &e4m3, NEAREST_EVEN) | (overflows & 0x7F)) << 8 * i;
                }
                quads[q * TILE_VECTORS] = (vi)codes;
            }
        }
}
