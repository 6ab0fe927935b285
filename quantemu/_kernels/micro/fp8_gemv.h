/* The truncating accumulator for E4M3 weights and so few rows that making integers would not pay. Once the cut is
   known, the weights become floats in registers, and every product is cut by converting it to an integer. */

enum { FP8_GEMV_MR = 2, E4M3_TOP = 15, LOG_TOP = 31 }; /* the highest exponent in a code, and in a logarithm */

static void pack_lifted_row(const Cube *cube, int blocks, PackedRow *row) { pack_truncating_row(1, cube, blocks, row); }

/* A code without its sign serves as its logarithm, though for a subnormal it is too high. */
static int pack_gemv_panel(const Cube *cube, int blocks, void *restrict memory)
{
    FloatPanel *panel = memory;
    vi needs_fallback = {0};
    memset(panel->as.logs.is_decoded, 0, sizeof panel->as.logs.is_decoded);
    FOR_VECTORS(b, vector) {
        const vi *quads = quads_of(panel, blocks, b, vector);
        vi largest = {0};
        UNROLLED for (int q = 0; q < BLOCK_QUADS; q++)
            largest = maximum8(largest, panel->as.logs.logs[b][vector][q] = quads[q * TILE_VECTORS] & each_byte(0x7F));
        needs_fallback |= set_units(cube->b, panel, b, vector, splat(LOG_TOP), largest != 0);
        needs_fallback |= (vi)((vu8)largest == 0x7F);
    }
    return any_bits(needs_fallback);
}

/* A row's block as floats: element 4q + i is at [i / 2][i % 2 * BLOCK_QUADS + q]. */
typedef float Lifted[2][BLOCK_PAIRS];

INLINE void gemv_rows(const int height, const Cube *cube, const PackedRow *rows, FloatPanel *whole, int vectors,
                      int blocks, vf (*terms)[KC_BLOCKS][PANEL_VECTORS])
{
    const LogPanel *panel = &whole->as.logs;
    const int bits = cube->bits;
    /* Where find_cut fails on E4M3 by E4M3, its lead is at most 2^2, and 21 bits from there hold every product. */
    const vi may_be_cut = splat(cube->a->is_e4m3 && bits >= 21 ? 0 : -1);
    NOT_UNROLLED for (int b = 0; b < blocks; b++) {
        Lifted lifted[FP8_GEMV_MR], *elements = lifted;
        Cut cuts[FP8_GEMV_MR][PANEL_VECTORS];
        vi unknown = {0};
        NOT_UNROLLED for (int r = 0; r < height; r++) {
            UNROLLED for (int at = 0; at < BLOCK_PAIRS; at += LANES) {
                vu16 pairs = (vu16)load(rows[r].as.fixed.integers + b * BLOCK + 2 * at);
                store(lifted[r][0] + at, (vi)low_value(pairs));
                store(lifted[r][1] + at, (vi)high_value(pairs));
            }
            /* All the cuts are found first, so that their long chains of instructions overlap. */
            NOT_UNROLLED for (int vector = 0; vector < vectors; vector++) {
                cuts[r][vector] = find_cut(bits, rows + r, b, panel, vector, splat(E4M3_TOP));
                unknown |= cuts[r][vector].unknown;
            }
        }
        NOT_UNROLLED for (int vector = 0; vector < vectors; vector++) {
            const vi *quads = quads_of(whole, blocks, b, vector);
            vi steps[FP8_GEMV_MR][2] = {0};
            prefetch_some(whole->ahead);
            __asm__ volatile("" : "+r"(elements) : : "memory"); /* or GCC keeps all their broadcasts, on the stack */
            UNROLLED for (int k = 0; k < BLOCK; k++) {
                /* Shift each code to where a float has those fields. A subnormal code becomes a subnormal float. */
                vi16 halves = (vi16)((vu16)quads[k / 4 * TILE_VECTORS] << (k % 2 ? 0 : 8)) >> 4;
                vf weights = (vf)((vu)halves << (k % 4 < 2 ? 16 : 0) & 0x87F00000);
                UNROLLED for (int r = 0; r < height; r++) {
                    vf products = elements[r][k % 4 / 2][k % 2 * BLOCK_QUADS + k / 4] * weights;
                    steps[r][k % 2] += to_integer(products * cuts[r][vector].to_steps);
                    PIN(steps[r][k % 2]);
                }
            }
            UNROLLED for (int r = 0; r < height; r++)
                terms[r][b][vector] =
                    term_of(steps[r][0] + steps[r][1], cuts[r][vector].shift, rows + r, b, panel, vector);
        }
        if (any_bits(unknown & may_be_cut))
            for (int r = 0; r < height; r++)
                for (int vector = 0; vector < vectors; vector++)
                    if (any_bits(cuts[r][vector].unknown))
                        terms[r][b][vector] = redo_cell(cube, rows + r, whole, blocks, b, vector);
    }
}

static void gemv_tile(const Cube *cube, const PackedRow *rows, int height, void *panel, int micro_panels, int blocks,
                      float *state)
{
    Terms terms;
    int r = 0;
    for (; r + FP8_GEMV_MR <= height; r += FP8_GEMV_MR)
        gemv_rows(FP8_GEMV_MR, cube, rows + r, panel, micro_panels * TILE_VECTORS, blocks, terms + r);
    if (r < height)
        gemv_rows(1, cube, rows + r, panel, micro_panels * TILE_VECTORS, blocks, terms + r);
    add_terms(cube->bits, terms, height, micro_panels, blocks, state);
}

static int suits_fp8_gemv(const GemmShape *shape) { return suits_fixed(shape) && shape->cube->b->is_e4m3; }
static int has_few_rows(const GemmShape *shape) { return shape->rows <= FP8_GEMV_MR; }

FLOAT_KERNEL(fp8_gemv, FP8_GEMV_MR, .applies = suits_fp8_gemv, .pays = has_few_rows,
             .floats = {pack_lifted_row, pack_gemv_panel, gemv_tile});
