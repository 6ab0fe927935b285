"""A job's steps and store: decoding them, and taking a tile through them."""

cimport numpy as cnp
from libc.stdint cimport int32_t, int64_t, uint8_t, uintptr_t
from libc.string cimport memset

from quantemu._kernels.micro cimport (
    BLOCK, GATE, MULTIPLY, NEAREST_EVEN, PANEL, REQUANTIZED, Kernels, Op, Source, Step, Store,
    ceil_div, element, round_up
)
from quantemu._kernels.product cimport gather_columns
from quantemu._kernels.records cimport read_grid, read_input, read_mx_rule, read_output, read_store, source_at

import numpy as np

from quantemu import jobs

cnp.import_array()

cdef enum:
    ALIGNMENT = 64

cdef object MxQuantize = jobs.MxQuantize


cdef int add_step(object given, int64_t problems, int64_t m, int64_t n, Program *program, list keep) except -1:
    cdef int at = program.count
    cdef int64_t rows, columns
    cdef int64_t shape[3]
    if at == MAX_STEPS:
        raise ValueError(f"a job has at most {MAX_STEPS} steps")
    cdef Step *step = &program.steps[at]
    program.count += 1
    _, op, values, factor, tile, _, _, own_steps, _ = given
    step.op = op._value_
    if step.op == GATE:
        read_input(values, None, shape, &program.gates[at])
        read_grid(values, values.itemsize, problems, m, n, &step.values)
        gate = &program.gates[at]
        gate.problem_stride, gate.first.row_stride = step.values.stride[0], step.values.stride[1]
        gate.first.column_stride = step.values.stride[2]
        program.gate_lengths[at] = len(own_steps)
        for own in own_steps:
            if own.op is op:
                raise ValueError("a gate's own steps cannot hold another gate")
            add_step(own, problems, m, n, program, keep)
        return 0
    step.tile_rows, step.tile_columns = tile
    if step.tile_rows < 1 or step.tile_columns < 1:
        raise ValueError(f"a step's tile must not be empty, as {tile} is")
    rows, columns = ceil_div(m, step.tile_rows), ceil_div(n, step.tile_columns)
    read_grid(<cnp.ndarray?>values, 4, problems, rows, columns, &step.values)
    if step.values.stride[2] not in (0, 4):
        keep.append(np.ascontiguousarray(values))
        read_grid(keep[len(keep) - 1], 4, problems, rows, columns, &step.values)
    return read_grid(factor, 4, problems, m, 1, &step.factor)


cdef int read_steps(object steps, int64_t problems, int64_t m, int64_t n, Program *program, list keep) except -1:
    """Describe the steps. Copies that they point to are added to `keep`."""
    program.count = 0
    for step in steps:
        add_step(step, problems, m, n, program, keep)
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


cdef void combine(const Kernels *kernels, Op op, const float *operands, int row_stride, int column_stride,
                  const Tile *tile) noexcept nogil:
    """Apply an operation whose operands are the tile's own. Their strides count floats."""
    cdef Step step
    memset(&step, 0, sizeof(Step))
    step.op, step.tile_rows, step.tile_columns, step.values.data = op, 1, 1, <char *>operands
    step.values.stride[1], step.values.stride[2] = 4 * row_stride, 4 * column_stride
    kernels.apply_step(&step, 0, 0, 0, tile.rows, <int>round_up(tile.columns, PANEL), tile.values)


cdef void apply_gate(const Kernels *kernels, const Program *program, int at, const Tile *tile) noexcept nogil:
    cdef char memory[4 * TILE_VALUES + ALIGNMENT]
    cdef Tile other = tile[0]
    other.values = <float *>(memory + (-<uintptr_t>memory) % ALIGNMENT)
    cdef Source source = source_at(&program.gates[at], tile.problem, tile.row, tile.column)
    kernels.load_tile(&source, tile.rows, tile.columns, other.values)
    apply_steps(kernels, program, at + 1, at + 1 + program.gate_lengths[at], &other)
    combine(kernels, MULTIPLY, other.values, <int>round_up(tile.columns, PANEL), 1, tile)


cdef void apply_steps(const Kernels *kernels, const Program *program, int at, int end, const Tile *tile) noexcept nogil:
    while at < end:
        if program.steps[at].op == GATE:
            apply_gate(kernels, program, at, tile)
            at += program.gate_lengths[at]
        else:
            kernels.apply_step(&program.steps[at], tile.problem, tile.row, tile.column, tile.rows, tile.columns,
                               tile.values)
        at += 1


cdef void apply_program(const Kernels *kernels, const Program *program, const Tile *tile) noexcept nogil:
    apply_steps(kernels, program, 0, program.count, tile)


cdef void scale_blocks(const Kernels *kernels, const Epilogue *epilogue, const Tile *tile) noexcept nogil:
    """Write the tile's MX scales, and leave its values scaled for the cast."""
    cdef uint8_t scales[2 * FINISH_ROWS]
    cdef char *to
    cdef int r, slot, pitch = <int>round_up(tile.columns, PANEL), groups = pitch // epilogue.mx_group
    if tile.columns < pitch:
        for r in range(tile.rows):
            memset(tile.values + r * pitch + tile.columns, 0, 4 * (pitch - tile.columns))
    kernels.mx_scale_run(&epilogue.rule, NEAREST_EVEN, tile.values, tile.rows * groups, epilogue.mx_group, scales)
    for r in range(tile.rows):
        to = element(&epilogue.scales, tile.problem, tile.row + r, tile.column // BLOCK)
        for slot in range(pitch // BLOCK):
            to[slot] = scales[r * groups + (slot if epilogue.mx_group == BLOCK else slot // 2)]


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
