/* A panel of small floats, and the pieces of decoding that every accumulator uses. */

enum { VALUE_BITS = 0xFFF0, FRACTION_TAG = 3, NAN_SCALE = 255, UNIT_SCALE = 127 };

/* One block of one micro-panel in fixed point; fp8_truncating.h explains the fields. */
typedef struct {
    vi integers[BLOCK_PAIRS][TILE_VECTORS];
    vf units[TILE_VECTORS], scales[TILE_VECTORS];
    int8_t depths[TILE_VECTORS][BLOCK], panel_depths[BLOCK];
    uint8_t residual_steps[BLOCK_PAIRS];
    int residual_count;
    vi residuals[BLOCK_PAIRS][TILE_VECTORS];
    vu16 values[TILE_VECTORS][BLOCK_PAIRS];
} FixedBlock;

/* One block of one micro-panel of a 4-bit format, as small integers. */
typedef struct {
    vi integers[BLOCK_QUADS * WIDTH_OF(INT4_FORM)][TILE_VECTORS];
    vf units[TILE_VECTORS];
} Fp4Block;

typedef struct {
    union {
        vf scaled[MICRO_PANELS][FLOAT_KC][TILE_VECTORS];
        FixedBlock fixed[MICRO_PANELS][KC_BLOCKS];
        Fp4Block fp4[MICRO_PANELS][KC_BLOCKS];
        uint8_t staging[PANEL * MAX_KC];
    } as;
    vi quads[FLOAT_KC / 4 * PANEL_VECTORS];
    int32_t scales[KC_BLOCKS][PANEL];
    int needs_fallback[MICRO_PANELS];
} FloatPanel;

enum { FLOAT_SPAN_ROWS = 24 };

#define FLOAT_KERNEL(id, applies_when, ...)                                                                 \
    static const GemmKernel id = {.name = #id, .applies = applies_when, .mr = MR, .nr = NR, .kc = FLOAT_KC, \
                                  .span_rows = FLOAT_SPAN_ROWS, .panel_size = sizeof(FloatPanel),           \
                                  .floats = {__VA_ARGS__}}

static void fetch_float_panel(const Matrix *matrix, int64_t column, int columns, int64_t k, int count, void *memory)
{
    FloatPanel *panel = memory;
    fetch_panel(matrix, column, columns, k, count, CODES, panel->as.staging, panel->quads);
}

/* The first of a block's quads for one vector of columns; the rest follow TILE_VECTORS apart. */
INLINE int first_quad(int blocks, int block, int vector)
{
    return (vector / TILE_VECTORS * blocks + block) * BLOCK_QUADS * TILE_VECTORS + vector % TILE_VECTORS;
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
            vi *quads = panel->quads + first_quad(blocks, block, vector);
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
