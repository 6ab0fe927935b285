"""Drivers that take a float array through steps, tile by tile: to store it, or to find its extremes."""

cimport numpy as cnp
from libc.stdint cimport INT32_MAX, INT32_MIN, int32_t, int64_t

from quantemu._kernels.micro cimport (
    PANEL, Array, Encoding, Kernels, Source, Store, ceil_div, element, round_up
)
from quantemu._kernels.records cimport (
    Program, apply_program, read_output, read_source, read_steps, read_store
)
from quantemu._kernels.runtime cimport current_kernels, run_tasks, threads_for

import numpy as np

from quantemu.formats import BF16, ELEMENTS
from quantemu.jobs import ConvertJob, CastFloat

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
    Array x, out
    Encoding encoding
    Program program
    Store store
    bint gelu
    int64_t span  # columns of one task


cdef struct Place:
    int64_t problem, row, column, end
    int rows


cdef inline Place place_of(const Work *work, int64_t index) noexcept nogil:
    cdef int64_t spans = ceil_div(work.shape[2], work.span), bands = ceil_div(work.shape[1], ROWS)
    cdef int64_t row = index // spans % bands * ROWS, column = index % spans * work.span
    return Place(index // spans // bands, row, column, min(column + work.span, work.shape[2]),
                 <int>min(<int64_t>ROWS, work.shape[1] - row))


cdef inline int compute_tile(const Work *work, const Place *at, float *tile) noexcept nogil:
    """Fill the tile at a place, and return its width."""
    cdef int columns = <int>min(<int64_t>PANEL, at.end - at.column)
    cdef Source source = Source(element(&work.x, at.problem, at.row, at.column), work.x.stride[1], work.x.stride[2],
                                work.encoding)
    work.kernels.load_tile(&source, at.rows, columns, tile)
    apply_program(work.kernels, &work.program, at.problem, at.row, at.column, at.rows, columns, tile)
    return columns


cdef void convert_task(const void *context, int64_t index, char *scratch) noexcept nogil:
    cdef const Work *work = <const Work *>context
    cdef Place at = place_of(work, index)
    cdef float *tile = <float *>scratch
    cdef int columns
    while at.column < at.end:
        columns = compute_tile(work, &at, tile)
        if work.gelu:
            work.kernels.gelu(tile, at.rows * PANEL)
        work.kernels.store_tile(&work.store, tile, at.rows, columns,
                                element(&work.out, at.problem, at.row, 0) + at.column * work.store.bits // 8,
                                work.out.stride[1])
        at.column += PANEL


cdef void extremes_task(const void *context, int64_t index, char *scratch) noexcept nogil:
    cdef const Work *work = <const Work *>context
    cdef Place at = place_of(work, index)
    cdef int64_t span = at.column // work.span
    cdef float *tile = <float *>scratch
    cdef int32_t *highest = <int32_t *>scratch + TILE_SIZE
    cdef int32_t *lowest = highest + TILE_SIZE
    cdef int i
    for i in range(at.rows * PANEL):
        highest[i], lowest[i] = INT32_MIN, INT32_MAX
    while at.column < at.end:
        work.kernels.widen_extremes(tile, at.rows, compute_tile(work, &at, tile), highest, lowest)
        at.column += PANEL
    for i in range(at.rows):
        work.kernels.finish_extremes(highest + i * PANEL, lowest + i * PANEL,
                                     <int32_t *>element(&work.out, at.problem, at.row + i, 2 * span))


cdef int read_input(object job, Work *work, list keep) except -1:
    work.kernels = current_kernels()
    read_source(job.x, work.shape, &work.x, &work.encoding)
    return read_steps(tuple(job.steps), work.shape[0], work.shape[1], work.shape[2], &work.program, keep)


cdef int run(const Work *work, bint find_extremes) except -1:
    cdef int64_t tasks = work.shape[0] * ceil_div(work.shape[1], ROWS) * ceil_div(work.shape[2], work.span)
    cdef int threads = threads_for(0.2 * work.shape[0] * work.shape[1] * round_up(work.shape[2], PANEL))
    return run_tasks(extremes_task if find_extremes else convert_task, work, tasks, threads, 3 * 4 * TILE_SIZE)


cdef int store(object job, bint gelu) except -1:
    cdef Work work
    cdef list keep = []
    read_input(job, &work, keep)
    read_store(job.store, &work.store)
    read_output(job.out, work.store.bits, work.shape[0], work.shape[1], work.shape[2], &work.out)
    work.gelu, work.span = gelu, SPAN
    return run(&work, False)


def convert(job):
    """Carry out a ConvertJob."""
    store(job, False)


def gelu(values):
    """Return the grouped operator's GELU of a float32 array, as bfloat16."""
    x = np.asarray(values, np.float32).reshape(1, 1, -1)
    out = np.empty(x.shape, ELEMENTS[BF16].array_type)
    store(ConvertJob(x, (), CastFloat(BF16), out), True)
    return out.reshape(np.shape(values))


cdef inline int32_t from_rank(int32_t rank) noexcept nogil:
    return rank ^ MAGNITUDE if rank < 0 else rank


def extremes(job):
    """Carry out an ExtremesJob, and return the highest and the lowest values."""
    cdef Work work
    cdef list keep = []
    cdef int64_t tile_rows, problem, tile, span, row
    read_input(job, &work, keep)
    tile_rows, work.span = job.tile
    if tile_rows < 1 or work.span < 1 or (work.span < work.shape[2] and work.span % PANEL):
        raise ValueError(f"a tile must span whole rows or a multiple of {PANEL} columns, not {job.tile}")
    cdef int64_t problems = work.shape[0], m = work.shape[1], spans = ceil_div(work.shape[2], work.span)
    by_row = np.empty((problems, m, 2 * spans), np.int32)
    read_output(by_row, 32, problems, m, 2 * spans, &work.out)
    run(&work, True)

    cdef cnp.ndarray result = np.empty((2, problems, ceil_div(m, tile_rows), spans), np.float32)
    cdef int32_t *highest = <int32_t *>result.data
    cdef int32_t *lowest = highest + cnp.PyArray_SIZE(result) // 2
    cdef const int32_t *pair
    cdef int32_t high, low
    for problem in range(problems):
        for tile in range(ceil_div(m, tile_rows)):
            for span in range(spans):
                high, low = INT32_MIN, INT32_MAX
                for row in range(tile * tile_rows, min((tile + 1) * tile_rows, m)):
                    pair = <const int32_t *>element(&work.out, problem, row, 2 * span)
                    high, low = max(high, pair[0]), min(low, pair[1])
                high, low = from_rank(high), from_rank(low)
                if max(high & MAGNITUDE, low & MAGNITUDE) > INFINITY_BITS:
                    high = low = NAN_BITS
                highest[0], lowest[0] = high, low
                highest += 1
                lowest += 1
    return result[0], result[1]
