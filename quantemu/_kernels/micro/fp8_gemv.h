/* The truncating accumulator for so few rows that turning weights into integers would not pay. Once the cut is known,
   the weights become floats in registers, and every product is cut by converting it to an integer. */

enum { FP8_GEMV_MR = 2 };

static void pack_lifted_row(const Cube *cube, int blocks, PackedRow *row) { pack_truncating_row(1, cube, blocks, row); }

INLINE vi pack_gemv_vector(const int is_e4m3, const CodeTable *table, const vi *quads, vi scales, int v,
                           FixedBlock *block)
{
    vi needs_fallback = pack_logs(is_e4m3, table, quads, scales, v, block), smallest = splat(-1);
    UNROLLED for (int q = 0; q < BLOCK_QUADS; q++)
        smallest = minimum8(smallest, add_bytes(block->logs[v][q], splat(-1)));
    block->tiny[v] = is_e4m3 ? (vi){0} : excess8(each_byte(7), smallest);
    return needs_fallback;
}

PACK_BLOCK(pack_gemv_block, pack_gemv_vector)

/* A row's block as floats: element 4q + i is at [i / 2][i % 2 * BLOCK_QUADS + q]. */
typedef float Lifted[2][BLOCK_PAIRS];

/* Set each row's `steps` to the sum of its cut products with one vector of a block. */
INLINE void sum_cut_products(const int height, const Lifted *lifted, const Cut (*cuts)[TILE_VECTORS], int v,
                             const vi *logs, const vi *quads, vu sign_shift, Cells *cells)
{
    vi steps[FP8_GEMV_MR][2] = {0};
    __asm__ volatile("" : "+r"(lifted)); /* or GCC keeps all their broadcasts, on the stack */
    UNROLLED for (int q = 0; q < BLOCK_QUADS; q++) {
        vu16 bytes = (vu16)logs[q], signs = (vu16)((vu)quads[q * TILE_VECTORS] << sign_shift);
        vu16 pairs[2] = {(bytes << 4 & 0x0FF0) | (signs << 8 & 0x8000), (bytes >> 4 & 0x0FF0) | (signs & 0x8000)};
        UNROLLED for (int i = 0; i < 4; i++) {
            vf weights = i < 2 ? low_value(pairs[i % 2]) : high_value(pairs[i % 2]);
            UNROLLED for (int r = 0; r < height; r++) {
                vf products = lifted[r][i / 2][i % 2 * BLOCK_QUADS + q] * weights;
                steps[r][i % 2] += to_integer(products * cuts[r][v].to_steps);
                PIN(steps[r][i % 2]);
            }
        }
    }
    UNROLLED for (int r = 0; r < height; r++)
        cells->sums[r][v] = steps[r][0] + steps[r][1];
}

/* Each stage takes all the cells in turn, so that their long chains of instructions overlap. */
INLINE void gemv_rows(const Cube *cube, const PackedRow *rows, int height, FloatPanel *panel, int micro_panel,
                      int blocks, float *state)
{
    const FixedBlock *fixed = panel->as.fixed[micro_panel];
    const vu sign_shift = (vu)splat(cube->b->sign_shift);
    const int bits = cube->bits;
    Lifted lifted[KC_BLOCKS][FP8_GEMV_MR];
    Cut cuts[KC_BLOCKS][FP8_GEMV_MR][TILE_VECTORS];
    Cells cells[KC_BLOCKS];
    vi unusual = {0};
    for (int b = 0; b < blocks; b++)
        for (int r = 0; r < height; r++) {
            UNROLLED for (int at = 0; at < BLOCK_PAIRS; at += LANES) {
                vu16 pairs = (vu16)load(rows[r].as.fixed.integers + b * BLOCK + 2 * at);
                store(lifted[b][r][0] + at, (vi)low_value(pairs));
                store(lifted[b][r][1] + at, (vi)high_value(pairs));
            }
            UNROLLED for (int v = 0; v < TILE_VECTORS; v++) {
                cuts[b][r][v] = find_cut(bits, rows + r, b, fixed + b, v);
                unusual |= cuts[b][r][v].unknown |= fixed[b].tiny[v];
            }
        }
    for (int b = 0; b < blocks; b++)
        NOT_UNROLLED for (int v = 0; v < TILE_VECTORS; v++) {
            const vi *quads = panel->quads + first_quad(blocks, b, micro_panel * TILE_VECTORS) + v;
            prefetch_some(panel->ahead);
            if (height == 1)
                sum_cut_products(1, lifted[b], cuts[b], v, fixed[b].logs[v], quads, sign_shift, cells + b);
            else
                sum_cut_products(FP8_GEMV_MR, lifted[b], cuts[b], v, fixed[b].logs[v], quads, sign_shift, cells + b);
        }
    for (int b = 0, any_unusual = any_bits(unusual); b < blocks; b++)
        for (int r = 0; r < height; r++)
            UNROLLED for (int v = 0; v < TILE_VECTORS; v++)
                cells[b].terms[r][v] =
                    any_unusual && any_bits(cuts[b][r][v].unknown)
                        ? redo_cell(cube, rows + r, panel, blocks, b, micro_panel * TILE_VECTORS + v)
                        : term_of(cells[b].sums[r][v], cuts[b][r][v].shift, rows + r, b, fixed + b, v);
    add_terms(bits, cells, height, blocks, state);
}

static void gemv_tile(const Cube *cube, const PackedRow *rows, int height, void *panel, int micro_panel, int blocks,
                      float *state)
{
    for (int r = 0; r < height; r += FP8_GEMV_MR)
        gemv_rows(cube, rows + r, least(FP8_GEMV_MR, height - r), panel, micro_panel, blocks, state + r * PANEL);
}

static int has_few_rows(const GemmShape *shape) { return shape->rows <= FP8_GEMV_MR; }

FLOAT_KERNEL(fp8_gemv, FP8_GEMV_MR, .applies = suits_fixed, .pays = has_few_rows,
             .floats = {pack_lifted_row, pack_gemv_block, gemv_tile});
