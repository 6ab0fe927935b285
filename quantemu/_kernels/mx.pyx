"""The driver of the MX quantizer."""

from libc.stdint cimport int64_t, uint8_t
from libc.string cimport memset

from quantemu._kernels.micro cimport BLOCK, MX_RUN, PANEL, Kernels, MxRule, Source, Store, ceil_div, round_up
from quantemu._kernels.records cimport (
    GATHERED_ROWS, TASK_VALUES, Input,
    dense_bytes, gathered, gathered_pitch, is_transposed, moved, read_input, read_mx_rule, read_store, source_at
)
from quantemu._kernels.runtime cimport current_kernels, run_tasks, threads_for

cdef enum:
    VALUES_SIZE = 4 * (MX_RUN + PANEL)

# The blocks lie along the rows of one matrix if `inner` is 1, and else down the columns of `outer` matrices.
cdef struct Work:
    const Kernels *kernels
    Input x
    int64_t rows, columns, slots
    int block
    bint along_rows, gathers
    MxRule rule
    Store store
    char *out
    uint8_t *scales
    int64_t task_rows, span  # of a task


cdef void quantize_along(const Work *work, Source x, int64_t row, int64_t column, int64_t end,
                         float *values) noexcept nogil:
    cdef int count, blocks, run = MX_RUN // work.block * work.block
    cdef uint8_t *scales = work.scales + row * work.slots
    if end == work.columns:
        scales[work.slots - 1] = 0
    while column < end:
        count = <int>min(<int64_t>run, end - column)
        blocks = <int>ceil_div(count, work.block)
        memset(values + count, 0, 4 * (blocks * work.block - count))
        work.kernels.load_tile(&x, 1, count, values)
        work.kernels.mx_scale_run(&work.rule, work.store.rounding, values, blocks, work.block,
                                  scales + column // work.block)
        work.kernels.store_tile(&work.store, values, 1, count,
                                work.out + (row * work.columns + column) * work.store.bits // 8, 0)
        column, x = column + count, moved(x, 0, count)


cdef void quantize_down(const Work *work, Source x, int64_t matrix, int64_t row, int64_t column,
                        int columns) noexcept nogil:
    """Quantize a pair of blocks down each of up to PANEL columns."""
    cdef uint8_t scales[2][PANEL]
    cdef uint8_t *to = work.scales + (matrix * work.slots + row // work.block) * work.columns + 2 * column
    cdef int i
    memset(scales[1], 0, PANEL)
    for i in range(2):
        if row < work.rows:
            work.kernels.mx_quantize_columns(
                &work.rule, &work.store, &x, <int>min(<int64_t>work.block, work.rows - row), columns,
                work.out + ((matrix * work.rows + row) * work.columns + column) * work.store.bits // 8,
                work.columns * work.store.bits // 8, scales[i])
            row, x = row + work.block, moved(x, work.block, 0)
    for i in range(columns):
        to[2 * i], to[2 * i + 1] = scales[0][i], scales[1][i]


cdef void quantize_task(const void *context, int64_t index, char *scratch) noexcept nogil:
    cdef const Work *work = <const Work *>context
    cdef int64_t spans = ceil_div(work.columns, work.span), m_blocks = ceil_div(work.rows, work.task_rows)
    cdef int64_t matrix = index // spans // m_blocks, row = index // spans % m_blocks * work.task_rows
    cdef int64_t column = index % spans * work.span, columns = min(work.span, work.columns - column), pair, panel
    cdef int r, rows = <int>min(work.task_rows, work.rows - row)
    cdef Source x = source_at(&work.x, matrix, row, column)
    if work.gathers:
        x = gathered(work.kernels, x, rows, columns, scratch + VALUES_SIZE)
    if work.along_rows:
        for r in range(rows):
            quantize_along(work, moved(x, r, 0), row + r, column, column + columns, <float *>scratch)
        return
    for pair in range(ceil_div(rows, 2 * work.block)):
        for panel in range(ceil_div(columns, PANEL)):
            quantize_down(work, moved(x, 2 * pair * work.block, panel * PANEL), matrix, row + 2 * pair * work.block,
                          column + panel * PANEL, <int>min(<int64_t>PANEL, columns - panel * PANEL))


def mx_quantize(job):
    """Carry out an MxJob."""
    cdef Work work
    cdef int64_t shape[3]
    read_input(job.x, None, shape, &work.x)
    read_store(job.store, &work.store)
    read_mx_rule(job.rule, job.store.dtype, &work.rule)
    cdef int64_t matrices = shape[0], elements = shape[0] * shape[1] * shape[2]
    work.kernels, work.block, work.along_rows = current_kernels(), job.block, shape[2] == 1
    work.rows, work.columns = shape[1], shape[2]
    if work.along_rows:
        matrices, work.rows, work.columns = 1, shape[0], shape[1]
        work.x.first.row_stride, work.x.first.column_stride = work.x.problem_stride, work.x.first.row_stride
    if work.block % BLOCK or not 0 < work.block <= MX_RUN:
        raise ValueError(f"an MX block is a multiple of {BLOCK} up to {MX_RUN}, not {work.block}")
    if work.store.bits > 8 or work.columns * work.store.bits % 8:
        raise ValueError(f"{job.store.dtype.name} codes do not fill the bytes of shape {job.x.shape}")
    work.slots = 2 * ceil_div(shape[1], 2 * work.block)
    work.out = dense_bytes(job.out, elements * work.store.bits // 8)
    work.scales = <uint8_t *>dense_bytes(job.scales, shape[0] * work.slots * shape[2])
    if elements == 0:
        return

    cdef int64_t values = min(<int64_t>TASK_VALUES, elements // 8 + 1), pair = 2 * work.block
    work.gathers = is_transposed(&work.x.first)
    work.task_rows = GATHERED_ROWS if work.gathers else ceil_div(values, work.columns)
    work.task_rows = min(work.rows, work.task_rows if work.along_rows else round_up(work.task_rows, pair))
    work.span = min(work.columns, round_up(ceil_div(values, work.task_rows), pair if work.along_rows else PANEL))
    run_tasks(quantize_task, &work, matrices * ceil_div(work.rows, work.task_rows) * ceil_div(work.columns, work.span),
              threads_for(0.2 * elements),
              VALUES_SIZE + work.gathers * work.task_rows * gathered_pitch(work.span * work.x.first.width))
