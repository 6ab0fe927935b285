"""The matmul driver.

Rows are cut into bands. A wave of bands is packed into the workspace; then each task multiplies one band by a
span of panels, usually one, over all of k, and finishes and stores it. No output is shared, so threads change no bit.
"""

cimport numpy as cnp
from libc.stdint cimport int64_t, uintptr_t

from quantemu._kernels cimport float_sums, integer_sums
from quantemu._kernels.epilogue cimport FINISH_ROWS, Epilogue, Tile, finish_tile, read_epilogue
from quantemu._kernels.micro cimport PANEL, RAW, TILE_ROWS, ceil_div, round_up
from quantemu._kernels.product cimport Band, Location, Product, locate, read_product, read_row_ends
from quantemu._kernels.runtime cimport run_tasks, threads_for

import numpy as np

from quantemu.formats import INT4, INT8

cnp.import_array()

cdef enum:
    WAVE_BYTES = 16 << 20  # of packed rows; it also keeps a task short enough for Ctrl-C
    WAVE_BANDS = 256
    BAND_ROWS = 1032  # packed rows whose running sums for one panel still fit a small L2 cache
    FEWEST_BAND_ROWS = 48  # below this, packing a panel again costs more than idle threads do
    TASKS_PER_THREAD = 8
    WIDEST_SPAN = 32
    PACK_ROWS = 12
    ALIGNMENT = 64

cdef struct Work:
    Product product
    Epilogue epilogue
    int64_t problems
    Location *a
    Location *b
    int64_t *row_ends  # NULL if each problem has all m rows
    int span  # panels to a task
    # The wave
    Band bands[WAVE_BANDS]
    int band_count, band_rows


cdef int64_t wave_size(int64_t row_size, double rows) noexcept:
    return <int64_t>min(rows * row_size, <double>max(<int64_t>WAVE_BYTES, row_size))


def workspace_size(dtype, rows, k):
    """Return the bytes that `matmul` needs to pack a left operand of this dtype, on any code path."""
    cdef int64_t length = min(k, 1 << 56), size = float_sums.packed_row_size(length)
    if dtype is INT8 or dtype is INT4:
        size = integer_sums.usual_row_size(length)
    return wave_size(round_up(size, ALIGNMENT), min(rows, 1 << 56)) + ALIGNMENT


cdef void pack_task(const void *context, int64_t index, char *_scratch) noexcept nogil:
    cdef const Work *work = <const Work *>context
    cdef int64_t parts = ceil_div(work.band_rows, PACK_ROWS)
    cdef const Band *band = &work.bands[index // parts]
    cdef int first = <int>(index % parts) * PACK_ROWS, end = min(first + PACK_ROWS, band.rows)
    if work.product.floats:
        float_sums.pack_rows(&work.product, band, first, end)
    else:
        integer_sums.pack_rows(&work.product, band, first, end)


cdef void multiply_panel(const Work *work, const Band *band, int64_t column, char *scratch, float *tile) noexcept nogil:
    cdef const Product *product = &work.product
    cdef int columns = <int>min(<int64_t>PANEL, product.n - column)
    if product.floats:
        float_sums.sum_panel(product, band, column, columns, scratch, tile)
    else:
        integer_sums.sum_panel(product, band, column, columns, scratch, tile)

    cdef Tile part = Tile(band.problem, band.row, column, 0, columns, tile)
    while part.row < band.row + band.rows:
        part.rows = <int>min(<int64_t>FINISH_ROWS, band.row + band.rows - part.row)
        finish_tile(product.kernels, &work.epilogue, &part)
        part.row += FINISH_ROWS
        part.values += FINISH_ROWS * PANEL


cdef void multiply_task(const void *context, int64_t index, char *scratch) noexcept nogil:
    cdef const Work *work = <const Work *>context
    cdef const Product *product = &work.product
    cdef int64_t spans = ceil_div(product.n, work.span * PANEL), column = index % spans * work.span * PANEL
    cdef const Band *band = &work.bands[index // spans]
    cdef int columns = <int>min(<int64_t>work.span * PANEL, product.n - column), panel
    cdef float *state = <float *>(scratch + product.kernels.panel_size)
    if integer_sums.is_streamed(product, band.rows):
        integer_sums.stream_panels(product, band, column, columns // PANEL, state)
    for panel in range(ceil_div(columns, PANEL)):
        multiply_panel(work, band, column + panel * PANEL, scratch, state + panel * band.rows * PANEL)


cdef int choose_span(const Product *product, int64_t most_rows, int threads) noexcept:
    """A streamed ND matrix is read across panels, so its tasks are wide, and come in a multiple of the threads."""
    if not integer_sums.is_streamed(product, most_rows) or product.b.block:
        return 1
    cdef int64_t panels = ceil_div(product.n, PANEL)
    return <int>ceil_div(panels, round_up(ceil_div(panels, WIDEST_SPAN), threads))


cdef int run_wave(Work *work, int threads) except -1:
    cdef const Product *product = &work.product
    cdef size_t state = (float_sums.state_size(product, work.band_rows) if product.floats
                         else integer_sums.state_size(product, work.band_rows))
    run_tasks(pack_task, work, work.band_count * ceil_div(work.band_rows, PACK_ROWS), threads, 0)
    run_tasks(multiply_task, work, work.band_count * ceil_div(product.n, work.span * PANEL), threads,
              product.kernels.panel_size + work.span * state)
    work.band_count = work.band_rows = 0
    return 0


cdef int decode(object job, Work *work, list keep) except -1:
    """Check a job and describe it. `work` then points into the job's arrays, and into those added to `keep`."""
    cdef Product *product = &work.product
    cdef int64_t problems = len(job.out if job.row_ends is None else job.row_ends)
    read_product(job, problems, product, keep)
    read_epilogue(job, problems, problems if job.row_ends is None else 1, product.m, product.n, &work.epilogue, keep)
    product.keep_integers = work.epilogue.store.encoding == RAW
    cdef cnp.ndarray tables = cnp.PyArray_EMPTY(1, [problems * (2 * sizeof(Location) + 8)], cnp.NPY_UINT8, False)
    keep.append(tables)
    work.problems, work.a, work.row_ends = problems, <Location *>tables.data, NULL
    work.b = work.a + problems
    locate(job.a, product.a, problems, product.m, product.k, work.a)
    locate(job.b, product.b, problems, product.n, product.k, work.b)
    if job.row_ends is not None:
        work.row_ends = <int64_t *>(work.b + problems)
        read_row_ends(job.row_ends, problems, product.m, work.row_ends)
    return 0


cdef inline (int64_t, int64_t) rows_of(const Work *work, int64_t problem) noexcept:
    if work.row_ends == NULL:
        return 0, work.product.m
    return work.row_ends[problem - 1] if problem else 0, work.row_ends[problem]


cdef bint holds(cnp.ndarray memory, int64_t size) noexcept:
    return cnp.PyArray_NBYTES(memory) >= size and cnp.PyArray_ISCARRAY(memory)


cdef int run(Work *work, object workspace) except -1:
    cdef const Product *product = &work.product
    cdef int64_t problem, row, end, total_rows = 0, tallest = 0, busy = 0
    for problem in range(work.problems):
        row, end = rows_of(work, problem)
        total_rows, tallest, busy = total_rows + end - row, max(tallest, end - row), busy + (row < end)

    cdef int64_t row_size = round_up(
        float_sums.packed_row_size(product.k) if product.floats else integer_sums.packed_row_size(product), ALIGNMENT)
    cdef int64_t size = wave_size(row_size, total_rows), used = 0
    if workspace is None or not holds(workspace, size + ALIGNMENT):
        workspace = np.empty(size + ALIGNMENT, np.uint8)
    cdef char *packed = <char *>cnp.PyArray_DATA(workspace)
    packed += (-<uintptr_t>packed) % ALIGNMENT

    # Packing a panel costs about as much as multiplying it by eight rows.
    cdef double products = (total_rows + 8.0 * busy) * product.n * product.k
    cdef int threads = threads_for(products / (50 if product.floats else 400))
    cdef int64_t most_rows = min(BAND_ROWS // (1 + product.split), max(1, WAVE_BYTES // row_size)), bands, rows
    if threads > 1:
        bands = ceil_div(TASKS_PER_THREAD * threads, ceil_div(product.n, PANEL))
        most_rows = min(most_rows, max(<int64_t>FEWEST_BAND_ROWS, round_up(ceil_div(total_rows, bands), TILE_ROWS)))

    work.span = choose_span(product, tallest, threads)
    work.band_count = work.band_rows = 0
    for problem in range(work.problems):
        row, end = rows_of(work, problem)
        while row < end:
            rows = round_up(ceil_div(end - row, ceil_div(end - row, most_rows)), TILE_ROWS)
            rows = min(rows, most_rows, end - row)
            if work.band_count == WAVE_BANDS or used + rows * row_size > size:
                run_wave(work, threads)
                used = 0
            work.bands[work.band_count] = Band(problem, row, work.a[problem], work.b[problem], <int>rows, packed + used)
            work.band_count += 1
            work.band_rows = max(work.band_rows, <int>rows)
            used += rows * row_size
            row += rows
    if work.band_count:
        run_wave(work, threads)
    return 0


def matmul(job, workspace=None):
    """Carry out a MatmulJob. `workspace` is a byte array of `workspace_size`; without one, it is allocated."""
    cdef Work work
    cdef list keep = []
    decode(job, &work, keep)
    run(&work, workspace)
