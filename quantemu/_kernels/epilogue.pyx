"""A job's steps and store: decoding them, and taking a tile through them."""

cimport numpy as cnp
from libc.stdint cimport int32_t, int64_t, uint8_t
from libc.string cimport memset

from quantemu._kernels.micro cimport (
    BLOCK, NEAREST_EVEN, PANEL, REQUANTIZED, Kernels, Step, Store, ceil_div, element
)
from quantemu._kernels.product cimport gather_columns
from quantemu._kernels.records cimport read_grid, read_mx_rule, read_output, read_store

import numpy as np

from quantemu import jobs

cnp.import_array()

cdef object MxQuantize = jobs.MxQuantize


cdef int read_steps(object steps, int64_t problems, int64_t m, int64_t n, Program *program, list keep) except -1:
    """Describe the steps. Copies that they point to are added to `keep`."""
    cdef Step *step
    cdef int64_t rows, columns
    if len(steps) > MAX_STEPS:
        raise ValueError(f"a job has at most {MAX_STEPS} steps, not {len(steps)}")
    program.count = 0
    for _, op, values, factor, tile, _, _ in steps:
        step = &program.steps[program.count]
        program.count += 1
        step.op = op._value_
        step.tile_rows, step.tile_columns = tile
        if step.tile_rows < 1 or step.tile_columns < 1 or (1 < step.tile_columns < n and step.tile_columns % PANEL):
            raise ValueError(f"a step's tile must be 1 or a multiple of {PANEL} wide, not {tile}")
        rows, columns = ceil_div(m, step.tile_rows), ceil_div(n, step.tile_columns)
        read_grid(<cnp.ndarray?>values, 4, problems, rows, columns, &step.values)
        if step.values.stride[2] not in (0, 4):
            keep.append(np.ascontiguousarray(values))
            read_grid(keep[len(keep) - 1], 4, problems, rows, columns, &step.values)
        read_grid(factor, 4, problems, m, 1, &step.factor)
    return 0


cdef int read_epilogue(object job, int64_t problems, int64_t matrices, int64_t m, int64_t n, Epilogue *epilogue,
                       list keep) except -1:
    """Describe a job's steps, store and outputs. There are `matrices` of those: one for each problem, or 1 for all."""
    store = job.store
    epilogue.mx_group = 0
    if type(store) is MxQuantize:
        if store.group not in (BLOCK, PANEL):
            raise ValueError(f"MxQuantize needs groups of {BLOCK} or {PANEL}, not {store.group}")
        epilogue.mx_group = store.group
        read_mx_rule(store.rule, store.dtype, &epilogue.rule)
        read_output(store.scales, 8, matrices, m, 2 * ceil_div(n, PANEL), &epilogue.scales)
        store = jobs.Quantize(store.dtype)
    read_store(store, &epilogue.store)
    if epilogue.store.encoding == REQUANTIZED:
        read_grid(store.offsets, 4, problems, 1, n, &epilogue.offsets)
        read_grid(store.signed, 4, problems, 1, n, &epilogue.is_signed)
    read_steps(job.steps, problems, m, n, &epilogue.program, keep)
    return read_output(job.out, epilogue.store.bits, matrices, m, n, &epilogue.out)


cdef void apply_program(const Kernels *kernels, const Program *program, const Tile *tile) noexcept nogil:
    cdef int i
    for i in range(program.count):
        kernels.apply_step(&program.steps[i], tile.problem, tile.row, tile.column, tile.rows, tile.columns, tile.values)


cdef void scale_blocks(const Kernels *kernels, const Epilogue *epilogue, const Tile *tile) noexcept nogil:
    """Write the tile's MX scales, and leave its values scaled for the cast."""
    cdef uint8_t scales[2 * FINISH_ROWS]
    cdef char *pair
    cdef int r, groups = PANEL // epilogue.mx_group
    if tile.columns < PANEL:
        for r in range(tile.rows):
            memset(tile.values + r * PANEL + tile.columns, 0, 4 * (PANEL - tile.columns))
    kernels.mx_scale_run(&epilogue.rule, NEAREST_EVEN, tile.values, tile.rows * groups, epilogue.mx_group, scales)
    for r in range(tile.rows):
        pair = element(&epilogue.scales, tile.problem, tile.row + r, tile.column // BLOCK)
        pair[0], pair[1] = scales[r * groups], scales[r * groups + groups - 1]


cdef void finish_tile(const Kernels *kernels, const Epilogue *epilogue, const Tile *tile) noexcept nogil:
    """Take a tile through the steps, and store it."""
    cdef Store store = epilogue.store
    cdef int32_t offsets[PANEL]
    cdef int32_t is_signed[PANEL]
    apply_program(kernels, &epilogue.program, tile)
    if epilogue.mx_group:
        scale_blocks(kernels, epilogue, tile)
    elif store.encoding == REQUANTIZED:
        gather_columns(&epilogue.offsets, tile.problem, 0, tile.column, tile.columns, offsets)
        gather_columns(&epilogue.is_signed, tile.problem, 0, tile.column, tile.columns, is_signed)
        store.offsets, store.is_signed = offsets, is_signed
    kernels.store_tile(&store, tile.values, tile.rows, tile.columns,
                       element(&epilogue.out, tile.problem, tile.row, 0) + tile.column * store.bits // 8,
                       epilogue.out.stride[1])
