"""The matmul driver.

Rows are cut into bands. A wave of bands is packed into the workspace; then each task multiplies one band by a
span of panels, usually one, over all of k, and finishes and stores it. No output is shared, so threads change no bit.
"""

cimport numpy as cnp
from libc.stdint cimport int32_t, int64_t, uint8_t, uintptr_t

from quantemu._kernels cimport float_sums, integer_sums
from quantemu._kernels.micro cimport (
    BLOCK, NEAREST_EVEN, PANEL, RAW, REQUANTIZED, TILE_ROWS, Array, Kernels, Matrix, MxRule, Store,
    ceil_div, element, round_up
)
from quantemu._kernels.product cimport BY_HALVES, Band, Product, gather_columns, read_product
from quantemu._kernels.records cimport (
    Program, apply_program, check_reach, read_grid, read_mx_rule, read_output, read_steps, read_store
)
from quantemu._kernels.runtime cimport run_tasks, threads_for

import numpy as np

from quantemu import jobs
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
    FINISH_ROWS = 16
    ALIGNMENT = 64
    WIDEST_INTEGER = 4  # bytes of a packed element: two halves of 16 bits

cdef object GeluMx = jobs.GeluMx

cdef struct Work:
    Product product
    Program program
    Store store
    Array out, offsets, is_signed
    # GeluMx
    int mx_group
    MxRule rule
    Array mx_scales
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
        size = integer_sums.packed_row_size(length, WIDEST_INTEGER)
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


cdef void activate(const Work *work, int64_t row, int64_t column, int rows, float *tile) noexcept nogil:
    """Apply GELU, write the tile's MX scales, and leave its values scaled for the cast."""
    cdef uint8_t scales[2 * FINISH_ROWS]
    cdef int r, slot, groups = PANEL // work.mx_group
    work.product.kernels.gelu(tile, rows * PANEL)
    work.product.kernels.mx_scale_run(&work.rule, NEAREST_EVEN, tile, rows * groups, work.mx_group, scales)
    for r in range(rows):
        for slot in range(2):
            element(&work.mx_scales, 0, row + r, column // BLOCK + slot)[0] = scales[r * groups + slot % groups]


cdef void multiply_panel(const Work *work, const Band *band, int64_t column, char *scratch, float *tile) noexcept nogil:
    cdef const Product *product = &work.product
    cdef const Kernels *kernels = product.kernels
    cdef int64_t row
    cdef int columns = <int>min(<int64_t>PANEL, product.n - column), part, rows
    if product.floats:
        float_sums.sum_panel(product, band, column, columns, scratch, tile)
    else:
        integer_sums.sum_panel(product, band, column, columns, scratch, tile)

    cdef Store store = work.store
    cdef int32_t offsets[PANEL]
    cdef int32_t is_signed[PANEL]
    if store.encoding == REQUANTIZED:
        gather_columns(&work.offsets, 0, 0, column, columns, offsets)
        gather_columns(&work.is_signed, 0, 0, column, columns, is_signed)
        store.offsets, store.is_signed = offsets, is_signed
    for part in range(ceil_div(band.rows, FINISH_ROWS)):
        row, rows = band.row + part * FINISH_ROWS, min(<int>FINISH_ROWS, band.rows - part * FINISH_ROWS)
        apply_program(kernels, &work.program, band.problem, row, column, rows, columns, tile)
        if work.mx_group:
            activate(work, row, column, rows, tile)
        kernels.store_tile(&store, tile, rows, columns,
                           element(&work.out, band.problem, row, 0) + column * store.bits // 8, work.out.stride[1])
        tile += FINISH_ROWS * PANEL


cdef void multiply_task(const void *context, int64_t index, char *scratch) noexcept nogil:
    cdef const Work *work = <const Work *>context
    cdef const Product *product = &work.product
    cdef int64_t spans = ceil_div(product.n, work.span * PANEL), column = index % spans * work.span * PANEL
    cdef const Band *band = &work.bands[index // spans]
    cdef int columns = <int>min(<int64_t>work.span * PANEL, product.n - column), panel
    cdef float *state = <float *>(scratch + product.kernels.panel_size)
    if integer_sums.is_streamed(product):
        integer_sums.stream_panels(product, band, column, columns // PANEL, state)
    for panel in range(ceil_div(columns, PANEL)):
        multiply_panel(work, band, column + panel * PANEL, scratch, state + panel * band.rows * PANEL)


cdef int choose_span(const Product *product, int threads) noexcept:
    """A streamed ND matrix is read across panels, so its tasks are wide, and come in a multiple of the threads."""
    if not integer_sums.is_streamed(product) or product.b.block:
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


cdef int read_finish(object job, int64_t problems, Work *work, list keep) except -1:
    cdef int64_t m = work.product.m, n = work.product.n
    store = job.store
    work.mx_group = 0
    if type(store) is GeluMx:
        if store.group not in (BLOCK, PANEL) or n % PANEL:
            raise ValueError(f"GeluMx needs groups of 32 or 64 and whole pairs, not {store.group} and n = {n}")
        work.mx_group = store.group
        read_mx_rule(store.rule, store.dtype, &work.rule)
        read_output(store.scales[None, ...], 8, 1, m, n // BLOCK, &work.mx_scales)
        store = jobs.Quantize(store.dtype)
    read_store(store, &work.store)
    if work.store.encoding == REQUANTIZED:
        read_grid(store.offsets, 4, 1, 1, n, &work.offsets)
        read_grid(store.signed, 4, 1, 1, n, &work.is_signed)
    work.product.keep_integers = work.store.encoding == RAW
    read_steps(tuple(job.steps), problems, m, n, &work.program, keep)
    return read_output(job.out, work.store.bits, problems if job.row_ends is None else 1, m, n, &work.out)


cdef cnp.ndarray read_integers(object given, int64_t count):
    """Return `count` aligned, dense int64 of our own, which no other thread can change once they are checked."""
    cdef cnp.ndarray values = cnp.PyArray_FROM_OTF(given, cnp.NPY_INT64,
                                                   cnp.NPY_ARRAY_CARRAY | cnp.NPY_ARRAY_ENSURECOPY)
    return values if cnp.PyArray_SIZE(values) == count else np.broadcast_to(values, count).copy()


cdef int check_operand(Matrix matrix, cnp.ndarray data, cnp.ndarray starts, int64_t lines, int64_t k) except -1:
    cdef int64_t i
    for i in range(cnp.PyArray_SIZE(starts)):
        matrix.start = (<int64_t *>starts.data)[i]
        check_reach(&matrix, cnp.PyArray_NBYTES(data), lines, k)
    return 0


cdef bint holds(cnp.ndarray memory, int64_t size) noexcept:
    return cnp.PyArray_NBYTES(memory) >= size and cnp.PyArray_ISCARRAY(memory)


def matmul(job, workspace=None):
    """Carry out a MatmulJob. `workspace` is a byte array of `workspace_size`; without one, it is allocated."""
    cdef Work work
    cdef Product *product = &work.product
    cdef list keep = []
    a, b, row_ends = job.a, job.b, job.row_ends
    cdef int64_t problems = len(job.out if row_ends is None else row_ends)
    read_product(job, problems, product, keep)
    read_finish(job, problems, &work, keep)
    cdef cnp.ndarray a_starts = read_integers(a.starts, problems), b_starts = read_integers(b.starts, problems)
    check_operand(product.a, a.data, a_starts, product.m, product.k)
    check_operand(product.b, b.data, b_starts, product.n, product.k)

    cdef const int64_t *ends = NULL
    cdef int64_t problem, row = 0, end, total_rows = problems * product.m
    if row_ends is not None:
        row_ends, total_rows = read_integers(row_ends, problems), 0
        ends = <const int64_t *>cnp.PyArray_DATA(row_ends)
        for problem in range(problems):
            if not total_rows <= ends[problem] <= product.m:
                raise ValueError(f"row_ends must rise from 0 to at most {product.m}, not {row_ends}")
            total_rows = ends[problem]

    cdef int halves = 2 if product.kind == BY_HALVES else 1
    cdef int64_t row_size = round_up(
        float_sums.packed_row_size(product.k) if product.floats
        else integer_sums.packed_row_size(product.k, halves * product.width), ALIGNMENT)
    cdef int64_t size = wave_size(row_size, total_rows), used = 0
    if workspace is None or not holds(workspace, size + ALIGNMENT):
        workspace = np.empty(size + ALIGNMENT, np.uint8)
    cdef char *packed = <char *>cnp.PyArray_DATA(workspace)
    packed += (-<uintptr_t>packed) % ALIGNMENT

    # Packing a panel costs about as much as multiplying it by eight rows.
    cdef double products = (total_rows + 8.0 * problems) * product.n * product.k
    cdef int threads = threads_for(products / (50 if product.floats else 400))
    cdef int64_t most_rows = min(BAND_ROWS // halves, max(1, WAVE_BYTES // row_size)), bands, rows
    if threads > 1:
        bands = ceil_div(TASKS_PER_THREAD * threads, ceil_div(product.n, PANEL))
        most_rows = min(most_rows, max(<int64_t>FEWEST_BAND_ROWS, round_up(ceil_div(total_rows, bands), TILE_ROWS)))

    work.span = choose_span(product, threads)
    work.band_count = work.band_rows = 0
    for problem in range(problems):
        if ends == NULL:
            row, end = 0, product.m
        else:
            end = ends[problem]
        while row < end:
            rows = round_up(ceil_div(end - row, ceil_div(end - row, most_rows)), TILE_ROWS)
            rows = min(rows, most_rows, end - row)
            if work.band_count == WAVE_BANDS or used + rows * row_size > size:
                run_wave(&work, threads)
                used = 0
            work.bands[work.band_count] = Band(problem, row, (<int64_t *>a_starts.data)[problem],
                                               (<int64_t *>b_starts.data)[problem], <int>rows, packed + used)
            work.band_count += 1
            work.band_rows = max(work.band_rows, <int>rows)
            used += rows * row_size
            row += rows
    if work.band_count:
        run_wave(&work, threads)
