"""Drivers that take an array through steps, tile by tile: to store it, or to find its extremes."""

cimport numpy as cnp
from libc.stdint cimport INT32_MAX, INT32_MIN, int32_t, int64_t
from libc.string cimport memcpy

from quantemu._kernels.epilogue cimport (
    Epilogue, Program, Tile, apply_program, combine, finish_tile, load_tile, read_epilogue, read_steps
)
from quantemu._kernels.micro cimport (
    DIVIDE, MULTIPLY, PANEL, Array, Encoding, Kernels, ceil_div, element, round_up
)
from quantemu._kernels.records cimport dense_bytes, read_output, read_source
from quantemu._kernels.runtime cimport Task, current_kernels, run_tasks, threads_for

import numpy as np

from quantemu import jobs

cnp.import_array()

cdef object ConvertJob = jobs.ConvertJob, RowQuantize = jobs.RowQuantize

cdef enum:
    ROWS = 8
    TILE_SIZE = ROWS * PANEL
    SPAN = 64 * PANEL  # columns of one task that stores
    KEPT_VALUES = 1 << 16  # of the rows that one task holds while it finds their scales
    MAGNITUDE = 0x7FFFFFFF
    INFINITY_BITS = 0x7F800000
    NAN_BITS = 0x7FC00000

cdef struct Work:
    const Kernels *kernels
    int64_t shape[3]
    Array x
    Encoding encoding
    Program measured  # the steps before extremes are found
    Epilogue epilogue  # of an ExtremesJob, only `out`, for each row's extremes
    # A task is a span of columns of a band of rows. With row_ends, `bands` lists their (problem, row, rows).
    int64_t span, band_count
    int band_rows
    const int64_t *bands
    # RowQuantize
    Program scale, multiplier
    bint multiplies
    Array scales


cdef inline int64_t start_task(const Work *work, int64_t index, char *scratch, Tile *tile) noexcept nogil:
    """Put a tile at a task's first column, and return where its columns end."""
    cdef int64_t spans = ceil_div(work.shape[2], work.span), band = index // spans, column = index % spans * work.span
    cdef int64_t in_problem = ceil_div(work.shape[1], work.band_rows), row = band % in_problem * work.band_rows
    tile[0] = Tile(band // in_problem, row, column, <int>min(<int64_t>work.band_rows, work.shape[1] - row), 0,
                   <float *>scratch)
    if work.bands:
        tile.problem, tile.row, tile.rows = work.bands[3 * band], work.bands[3 * band + 1], work.bands[3 * band + 2]
    return min(column + work.span, work.shape[2])


cdef void convert_task(const void *context, int64_t index, char *scratch) noexcept nogil:
    cdef const Work *work = <const Work *>context
    cdef Tile tile
    cdef int64_t end = start_task(work, index, scratch, &tile)
    while tile.column < end:
        tile.columns = <int>min(<int64_t>PANEL, end - tile.column)
        load_tile(work.kernels, &work.x, work.encoding, &tile)
        finish_tile(work.kernels, &work.epilogue, &tile)
        tile.column += PANEL


cdef void measure(const Work *work, Tile tile, int64_t end, bint keeps_tiles, int32_t *ranks) noexcept nogil:
    """Find each row's highest and lowest rank. Scratch holds two tiles of running ranks, and then those of values."""
    cdef int32_t *highest = <int32_t *>tile.values
    cdef int32_t *lowest = highest + TILE_SIZE
    cdef int i
    for i in range(tile.rows * PANEL):
        highest[i], lowest[i] = INT32_MIN, INT32_MAX
    tile.values += 2 * TILE_SIZE
    while tile.column < end:
        tile.columns = <int>min(<int64_t>PANEL, end - tile.column)
        load_tile(work.kernels, &work.x, work.encoding, &tile)
        apply_program(work.kernels, &work.measured, &tile)
        work.kernels.widen_extremes(tile.values, tile.rows, tile.columns, highest, lowest)
        tile.column += PANEL
        tile.values += keeps_tiles * tile.rows * PANEL
    for i in range(tile.rows):
        work.kernels.finish_extremes(highest + i * PANEL, lowest + i * PANEL, ranks + 2 * i)


cdef void extremes_task(const void *context, int64_t index, char *scratch) noexcept nogil:
    cdef const Work *work = <const Work *>context
    cdef Tile tile
    cdef int32_t ranks[2 * ROWS]
    cdef int64_t end = start_task(work, index, scratch, &tile), span = tile.column // work.span
    cdef int i
    measure(work, tile, end, False, ranks)
    for i in range(tile.rows):
        memcpy(element(&work.epilogue.out, tile.problem, tile.row + i, 2 * span), ranks + 2 * i, 8)


cdef inline int32_t from_rank(int32_t rank) noexcept nogil:
    return rank ^ MAGNITUDE if rank < 0 else rank


cdef void from_amax(const Work *work, const Program *steps, const int32_t *ranks, int rows,
                    int32_t *bits) noexcept nogil:
    """Take each row's amax through steps, in a tile of one row."""
    cdef Tile tile = Tile(0, 0, 0, 1, rows, <float *>bits)
    cdef int i
    for i in range(rows):
        bits[i] = max(from_rank(ranks[2 * i]) & MAGNITUDE, from_rank(ranks[2 * i + 1]) & MAGNITUDE)
    apply_program(work.kernels, steps, &tile)
    for i in range(rows):
        if bits[i] & MAGNITUDE > INFINITY_BITS:
            bits[i] = NAN_BITS


cdef void quantize_rows_task(const void *context, int64_t index, char *scratch) noexcept nogil:
    cdef const Work *work = <const Work *>context
    cdef Tile tile
    cdef int32_t ranks[2 * ROWS]
    cdef int64_t end = start_task(work, index, scratch, &tile)
    measure(work, tile, end, True, ranks)
    from_amax(work, &work.scale, ranks, tile.rows, <int32_t *>scratch)
    memcpy(element(&work.scales, tile.problem, 0, tile.row), scratch, 4 * tile.rows)
    if work.multiplies:
        from_amax(work, &work.multiplier, ranks, tile.rows, <int32_t *>scratch)
    tile.values += 2 * TILE_SIZE
    while tile.column < end:
        tile.columns = <int>min(<int64_t>PANEL, end - tile.column)
        combine(work.kernels, MULTIPLY if work.multiplies else DIVIDE, <float *>scratch, 1, 0, &tile)
        finish_tile(work.kernels, &work.epilogue, &tile)
        tile.column += PANEL
        tile.values += tile.rows * PANEL


cdef int list_bands(object row_ends, Work *work, list keep) except -1:
    cdef int64_t start = 0, problem, end, row
    cdef list bands = []
    for problem, end in enumerate(row_ends.tolist()):
        if work.shape[0] != 1 or not start <= end <= work.shape[1]:
            raise ValueError(f"row_ends must rise to at most the {work.shape[1]} rows of one matrix, not {row_ends}")
        for row in range(start, end, work.band_rows):
            bands += [problem, row, min(<int64_t>work.band_rows, end - row)]
        start = end
    cdef cnp.ndarray table = np.array(bands, np.int64)
    keep.append(table)
    work.bands, work.band_count = <int64_t *>table.data, len(bands) // 3
    return 0


cdef int read_input(object x, Work *work) except -1:
    read_source(x, work.shape, &work.x, &work.encoding)
    work.band_rows, work.bands, work.span = ROWS, NULL, SPAN
    work.measured.count = work.epilogue.program.count = 0
    return 0


cdef int run(Task task, Work *work, int64_t tiles) except -1:
    """`tiles` is how many tiles of values a task holds at a time."""
    cdef int steps = work.measured.count + work.epilogue.program.count
    cdef int64_t bands = work.band_count if work.bands else work.shape[0] * ceil_div(work.shape[1], work.band_rows)
    cdef int threads = threads_for(0.1 * max(2, steps) * work.shape[0] * work.shape[1] * round_up(work.shape[2], PANEL))
    work.kernels = current_kernels()
    return run_tasks(task, work, bands * ceil_div(work.shape[2], work.span), threads,
                     4 * (2 * TILE_SIZE + tiles * work.band_rows * PANEL))


def convert(job):
    """Carry out a ConvertJob."""
    cdef Work work
    cdef list keep = []
    x, steps, store, out, row_ends = job
    read_input(x, &work)
    cdef int64_t matrices = work.shape[0], m = work.shape[1], n = work.shape[2]
    cdef int64_t problems = matrices if row_ends is None else len(row_ends)
    cdef bint by_rows = type(store) is RowQuantize
    if by_rows:
        read_steps(steps, problems, m, n, &work.measured, keep)
        read_steps(store.scale, 1, 1, 1, &work.scale, keep)
        read_steps(store.multiplier or (), 1, 1, 1, &work.multiplier, keep)
        read_output(store.scales[:, None], 32, matrices, 1, m, &work.scales)
        work.multiplies, work.span = store.multiplier is not None, max(n, 1)
        work.band_rows = <int>max(1, min(<int64_t>ROWS, KEPT_VALUES // work.span))
        job = ConvertJob(x, store.steps, store.cast, out)
    read_epilogue(job, problems, matrices, m, n, &work.epilogue, keep)
    if row_ends is not None:
        list_bands(row_ends, &work, keep)
    if by_rows:
        run(quantize_rows_task, &work, ceil_div(n, PANEL))
    else:
        run(convert_task, &work, 1)


def extremes(job):
    """Carry out an ExtremesJob."""
    cdef Work work
    cdef list keep = []
    cdef int64_t tile_rows, problem, tile, span, row
    read_input(job.x, &work)
    read_steps(job.steps, work.shape[0], work.shape[1], work.shape[2], &work.measured, keep)
    tile_rows, work.span = job.tile
    if tile_rows < 1 or work.span < 1 or (work.span < work.shape[2] and work.span % PANEL):
        raise ValueError(f"a tile must span whole rows or a multiple of {PANEL} columns, not {job.tile}")
    cdef int64_t problems = work.shape[0], m = work.shape[1], spans = ceil_div(work.shape[2], work.span)
    cdef int64_t tiles = problems * ceil_div(m, tile_rows) * spans
    cdef char *out = dense_bytes(job.out, 8 * tiles)
    by_row = np.empty((problems, m, 2 * spans), np.int32)
    read_output(by_row, 32, problems, m, 2 * spans, &work.epilogue.out)
    run(extremes_task, &work, 1)

    cdef const int32_t *pair
    cdef int32_t high, low
    for problem in range(problems):
        for tile in range(ceil_div(m, tile_rows)):
            for span in range(spans):
                high, low = INT32_MIN, INT32_MAX
                for row in range(tile * tile_rows, min((tile + 1) * tile_rows, m)):
                    pair = <const int32_t *>element(&work.epilogue.out, problem, row, 2 * span)
                    high, low = max(high, pair[0]), min(low, pair[1])
                high, low = from_rank(high), from_rank(low)
                if max(high & MAGNITUDE, low & MAGNITUDE) > INFINITY_BITS:
                    high = low = NAN_BITS
                memcpy(out, &high, 4)
                memcpy(out + 4 * tiles, &low, 4)
                out += 4
