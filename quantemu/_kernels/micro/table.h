/* Every microkernel, compiled for the including code path, and that path's table. */
#include "casts.h"
#include "dot.h"
#include "crossed.h"
#include "fetch.h"
#include "integer.h"
#include "thin.h"
#include "stream.h"

#include "float_panel.h"
#include "careful.h"
#include "fixed_point.h"
#include "narrow.h"
#include "sequential.h"
#include "cube.h"

#include "activations.h"
#include "steps.h"
#include "mx.h"

/* Run the innermost instruction on registers alone, and return how many operations that was. */
static double peak_loop(int integers, int64_t rounds)
{
    static volatile int32_t unknown;
    Sums sums;
    vi a = splat(unknown), b = splat(unknown);
    FOR_TILE(TILE_ROWS, r, v) sums[r][v] = splat(unknown);
    if (integers)
        for (int64_t i = 0; i < rounds; i++) {
            FOR_TILE(TILE_ROWS, r, v) sums[r][v] = dot(WIDE_FORM, sums[r][v], WIDE_FORM == BYTES ? a : sums[r][v], b);
        }
    else
        for (int64_t i = 0; i < rounds; i++) {
            FOR_TILE(TILE_ROWS, r, v) sums[r][v] = (vi)multiply_add((vf)sums[r][v], (vf)sums[r][v], (vf)b);
        }
    FOR_TILE(TILE_ROWS, r, v) a |= sums[r][v];
    return 2.0 * (double)rounds * TILE_ROWS * STRIP * (integers ? 4 / WIDTH_OF(WIDE_FORM) : 1) + any_bits(a);
}

#define QUOTED(name) #name
#define NAME_OF(path) QUOTED(path)
#define PREFIXED(name) quantemu_##name
#define TABLE_OF(path) PREFIXED(path)

const Kernels TABLE_OF(PATH) = {
    .name = NAME_OF(PATH),
    .integer_bytes = {WIDTH_OF(WIDE_FORM), WIDTH_OF(NARROW_FORM), WIDTH_OF(CROSSED_FORM)},
    .integer_rows = {TILE_ROWS, TILE_ROWS, HEIGHT_OF(CROSSED_FORM)},
    .stream_rows = STREAM_ROWS,
    .panel_size = sizeof(union { IntegerPanel integers; FloatPanel floats; }),
    .pack_integer_row = pack_integer_row,
    .pack_integer_panel = pack_integer_panel,
    .integer_tile = integer_tile,
    .pack_thin_row = pack_thin_row,
    .thin_product = thin_product,
    .stream_product = stream_product,
    .fold_split = fold_split,
    .join_halves = join_halves,
    .finish_integers = finish_integers,
    .pack_float_row = pack_float_row,
    .fetch_float_panel = fetch_float_panel,
    .rescale_weights = rescale_weights,
    .prepare_float_panel = prepare_float_panel,
    .float_tile = float_tile,
    .fold_block = fold_block,
    .load_tile = load_tile,
    .apply_step = apply_step,
    .store_tile = store_tile,
    .widen_extremes = widen_extremes,
    .finish_extremes = finish_extremes,
    .mx_scale_run = mx_scale_run,
    .mx_quantize_columns = mx_quantize_columns,
    .peak_loop = peak_loop,
};
