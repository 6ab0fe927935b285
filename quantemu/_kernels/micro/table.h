/* Every microkernel, compiled for the including code path, and that path's table. */
#include "casts.h"
#include "dot.h"
#include "winograd.h"
#include "fetch.h"
#include "integer.h"
#include "gemv.h"

#include "float_panel.h"
#include "fallback.h"
#include "logs.h"
#include "fp8_rows.h"
#include "fp8_truncating.h"
#include "fp8_gemv.h"
#include "fp4.h"
#include "fp8_fp32.h"
#include "cube.h"

#include "activations.h"
#include "copies.h"
#include "steps.h"
#include "mx.h"

/* Run the innermost instruction on registers alone, and return how many operations that was. */
static double peak_loop(int integers, int64_t rounds)
{
    static volatile int32_t unknown;
    Sums sums;
    vi a = splat(unknown), b = splat(unknown);
    FOR_TILE(MR, r, v) sums[r][v] = splat(unknown);
    if (integers)
        for (int64_t i = 0; i < rounds; i++) {
            FOR_TILE(MR, r, v) sums[r][v] = dot(INT8_FORM, sums[r][v], INT8_FORM == BYTES ? a : sums[r][v], b);
        }
    else
        for (int64_t i = 0; i < rounds; i++) {
            FOR_TILE(MR, r, v) sums[r][v] = (vi)multiply_add((vf)sums[r][v], (vf)sums[r][v], (vf)b);
        }
    FOR_TILE(MR, r, v) a |= sums[r][v];
    return 2.0 * (double)rounds * MR * NR * (integers ? 4 / WIDTH_OF(INT8_FORM) : 1) + any_bits(a);
}

#ifndef OWN_KERNELS
#define OWN_KERNELS
#endif

/* The first entry that applies and pays is used. A path's own come first, so each overrides any of the same name. */
static const GemmKernel *const gemm_kernels[] = {
    INT4_GEMV_KERNELS OWN_KERNELS &int8_gemv_k_major, &int8_gemv_n_major, &int8,
    &fp4, &fp8_gemv, &fp8_truncating, &fp8_fp32, &float_fallback, NULL};

#define QUOTED(name) #name
#define NAME_OF(path) QUOTED(path)
#define PREFIXED(name) quantemu_##name
#define TABLE_OF(path) PREFIXED(path)

const Kernels TABLE_OF(PATH) = {
    .name = NAME_OF(PATH),
    .gemm = gemm_kernels,
    .accumulate_chain = accumulate_chain,
    .add_to_corrections = add_to_corrections,
    .join_halves = join_halves,
    .finish_integers = finish_integers,
    .read_float_row = read_float_row,
    .fetch_float_panel = fetch_float_panel,
    .rescale_weights = rescale_weights,
    .fetch_panel_scales = fetch_panel_scales,
    .pack_float_panel = pack_float_panel,
    .float_tiles = float_tiles,
    .accumulate_block = accumulate_block,
    .gather = gather,
    .copy_rows = copy_rows,
    .load_tile = load_tile,
    .apply_step = apply_step,
    .store_tile = store_tile,
    .widen_extremes = widen_extremes,
    .mx_scale_run = mx_scale_run,
    .mx_quantize_columns = mx_quantize_columns,
    .peak_loop = peak_loop,
};
