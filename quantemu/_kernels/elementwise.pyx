"""Drivers that take a float array through steps, tile by tile: to store it, or to find its extremes."""

cimport numpy as cnp
from libc.stdint cimport INT32_MAX, INT32_MIN, int32_t, int64_t
from libc.string cimport memcpy

from quantemu._kernels.epilogue cimport Epilogue, Tile, apply_program, finish_tile, read_epilogue, read_steps
from quantemu._kernels.micro cimport PANEL, Array, Encoding, Kernels, Source, ceil_div, element, round_up
from quantemu._kernels.records cimport dense_bytes, read_output, read_source
from quantemu._kernels.runtime cimport current_kernels, run_tasks, threads_for

import numpy as np

cnp.import_array()

cdef enum:
    ROWS = 8
    TILE_SIZE = ROWS * PANEL
    SPAN = 64 * PANEL  # columns of one task that stores
    MAGNITUDE = 0x7FFFFFFF
    INFINITY_BITS = 0x7F800000
    NAN_BITS = 0x7FC00000

cdef struct Work:
    const Kernels *kernels
    int64_t shape[3]
    Array x
    Encoding encoding
    Epilogue epilogue  # of an ExtremesJob, only the steps and each row's extremes as `out`
    int64_t span  # columns of one task


cdef inline int64_t start_task(const Work *work, int64_t index, char *scratch, Tile *tile) noexcept nogil:
    """Put a tile at a task's first column, and return where its columns end."""
    cdef int64_t spans = ceil_div(work.shape[2], work.span), bands = ceil_div(work.shape[1], ROWS)
    cdef int64_t row = index // spans % bands * ROWS, column = index % spans * work.span
    tile[0] = Tile(index // spans // bands, row, column, <int>min(<int64_t>ROWS, work.shape[1] - row), 0,
                   <float *>scratch)
    return min(column + work.span, work.shape[2])


cdef inline void load(const Work *work, Tile *tile, int64_t end) noexcept nogil:
    cdef Source source = Source(element(&work.x, tile.problem, tile.row, tile.column), work.x.stride[1],
                                work.x.stride[2], work.encoding)
    tile.columns = <int>min(<int64_t>PANEL, end - tile.column)
    work.kernels.load_tile(&source, tile.rows, tile.columns, tile.values)


cdef void convert_task(const void *context, int64_t index, char *scratch) noexcept nogil:
    cdef const Work *work = <const Work *>context
    cdef Tile tile
    cdef int64_t end = start_task(work, index, scratch, &tile)
    while tile.column < end:
        load(work, &tile, end)
        finish_tile(work.kernels, &work.epilogue, &tile)
        tile.column += PANEL


cdef void extremes_task(const void *context, int64_t index, char *scratch) noexcept nogil:
    cdef const Work *work = <const Work *>context
    cdef Tile tile
    cdef int64_t end = start_task(work, index, scratch, &tile), span = tile.column // work.span
    cdef int32_t *highest = <int32_t *>scratch + TILE_SIZE
    cdef int32_t *lowest = highest + TILE_SIZE
    cdef int i
    for i in range(tile.rows * PANEL):
        highest[i], lowest[i] = INT32_MIN, INT32_MAX
    while tile.column < end:
        load(work, &tile, end)
        apply_program(work.kernels, &work.epilogue.program, &tile)
        work.kernels.widen_extremes(tile.values, tile.rows, tile.columns, highest, lowest)
        tile.column += PANEL
    for i in range(tile.rows):
        work.kernels.finish_extremes(highest + i * PANEL, lowest + i * PANEL,
                                     <int32_t *>element(&work.epilogue.out, tile.problem, tile.row + i, 2 * span))


cdef int run(Work *work, bint find_extremes) except -1:
    cdef int64_t tasks = work.shape[0] * ceil_div(work.shape[1], ROWS) * ceil_div(work.shape[2], work.span)
    cdef int threads = threads_for(0.2 * work.shape[0] * work.shape[1] * round_up(work.shape[2], PANEL))
    work.kernels = current_kernels()
    return run_tasks(extremes_task if find_extremes else convert_task, work, tasks, threads, 3 * 4 * TILE_SIZE)


def convert(job):
    """Carry out a ConvertJob."""
    cdef Work work
    cdef list keep = []
    read_source(job.x, work.shape, &work.x, &work.encoding)
    read_epilogue(job, work.shape[0], work.shape[0], work.shape[1], work.shape[2], &work.epilogue, keep)
    work.span = SPAN
    run(&work, False)


cdef inline int32_t from_rank(int32_t rank) noexcept nogil:
    return rank ^ MAGNITUDE if rank < 0 else rank


def extremes(job):
    """Carry out an ExtremesJob."""
    cdef Work work
    cdef list keep = []
    cdef int64_t tile_rows, problem, tile, span, row
    read_source(job.x, work.shape, &work.x, &work.encoding)
    read_steps(job.steps, work.shape[0], work.shape[1], work.shape[2], &work.epilogue.program, keep)
    tile_rows, work.span = job.tile
    if tile_rows < 1 or work.span < 1 or (work.span < work.shape[2] and work.span % PANEL):
        raise ValueError(f"a tile must span whole rows or a multiple of {PANEL} columns, not {job.tile}")
    cdef int64_t problems = work.shape[0], m = work.shape[1], spans = ceil_div(work.shape[2], work.span)
    cdef int64_t tiles = problems * ceil_div(m, tile_rows) * spans
    cdef char *out = dense_bytes(job.out, 8 * tiles)
    by_row = np.empty((problems, m, 2 * spans), np.int32)
    read_output(by_row, 32, problems, m, 2 * spans, &work.epilogue.out)
    run(&work, True)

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
