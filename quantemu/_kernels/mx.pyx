"""The driver of the MX quantizer."""

from libc.stdint cimport int64_t, uint8_t
from libc.string cimport memset

from quantemu._kernels.micro cimport (
    BLOCK, MX_RUN, PANEL, Array, Encoding, Kernels, MxRule, Source, Store, ceil_div, element
)
from quantemu._kernels.records cimport dense_bytes, read_mx_rule, read_source, read_store
from quantemu._kernels.runtime cimport current_kernels, run_tasks, threads_for

cdef enum:
    TASK_ELEMENTS = 1 << 16

cdef struct Work:
    const Kernels *kernels
    Array x
    Encoding encoding
    int64_t outer, length, inner, slots
    int block
    MxRule rule
    Store store
    char *out
    uint8_t *scales
    # A piece is a run of blocks along the last axis, or one block down a panel of columns.
    int64_t pieces, task_pieces
    int run


cdef void quantize_run(const Work *work, int64_t piece, float *values) noexcept nogil:
    cdef const Kernels *kernels = work.kernels
    cdef int64_t runs = ceil_div(work.length, work.run), line = piece // runs, first = piece % runs * work.run
    cdef int count = <int>min(<int64_t>work.run, work.length - first), blocks = <int>ceil_div(count, work.block)
    cdef int rows = count // PANEL, rest = count % PANEL, row_size = PANEL * work.store.bits // 8
    cdef Source source = Source(element(&work.x, line, first, 0), PANEL * work.x.stride[1], work.x.stride[1],
                                work.encoding)
    cdef char *out = work.out + (line * work.length + first) * work.store.bits // 8
    cdef uint8_t *scales = work.scales + line * work.slots + first // work.block

    memset(values + count, 0, 4 * (blocks * work.block - count))
    kernels.load_tile(&source, rows, PANEL, values)
    if rest:
        source.data += rows * source.row_stride
        kernels.load_tile(&source, 1, rest, values + rows * PANEL)
    kernels.mx_scale_run(&work.rule, work.store.rounding, values, blocks, work.block, scales)
    kernels.store_tile(&work.store, values, rows, PANEL, out, row_size)
    if rest:
        kernels.store_tile(&work.store, values + rows * PANEL, 1, rest, out + rows * row_size, 0)
    if first + count == work.length and ceil_div(work.length, work.block) < work.slots:
        scales[blocks] = 0


cdef void quantize_columns(const Work *work, int64_t piece) noexcept nogil:
    cdef int64_t panels = ceil_div(work.inner, PANEL), column = piece % panels * PANEL
    cdef int64_t slot = piece // panels % work.slots, matrix = piece // panels // work.slots, row = slot * work.block
    cdef int i, columns = <int>min(<int64_t>PANEL, work.inner - column)
    cdef uint8_t scales[PANEL]
    cdef Source source
    memset(scales, 0, PANEL)
    if row < work.length:
        source = Source(element(&work.x, matrix, row, column), work.x.stride[1], work.x.stride[2], work.encoding)
        work.kernels.mx_quantize_columns(
            &work.rule, &work.store, &source, <int>min(<int64_t>work.block, work.length - row), columns,
            work.out + ((matrix * work.length + row) * work.inner + column) * work.store.bits // 8,
            work.inner * work.store.bits // 8, scales)
    cdef uint8_t *to = work.scales + 2 * ((matrix * work.slots + slot) // 2 * work.inner + column) + slot % 2
    for i in range(columns):
        to[2 * i] = scales[i]


cdef void quantize_task(const void *context, int64_t index, char *scratch) noexcept nogil:
    cdef const Work *work = <const Work *>context
    cdef int64_t piece
    for piece in range(index * work.task_pieces, min((index + 1) * work.task_pieces, work.pieces)):
        if work.inner == 1:
            quantize_run(work, piece, <float *>scratch)
        else:
            quantize_columns(work, piece)


def mx_quantize(job):
    """Carry out an MxJob."""
    cdef Work work
    cdef int64_t shape[3]
    read_source(job.x, shape, &work.x, &work.encoding)
    read_store(job.store, &work.store)
    read_mx_rule(job.rule, job.store.dtype, &work.rule)
    work.kernels, work.block = current_kernels(), job.block
    work.outer, work.length, work.inner = shape[0], shape[1], shape[2]
    if work.block % BLOCK or not 0 < work.block <= MX_RUN:
        raise ValueError(f"an MX block is a multiple of {BLOCK} up to {MX_RUN}, not {work.block}")
    if work.store.bits > 8 or (work.length if work.inner == 1 else work.inner) * work.store.bits % 8:
        raise ValueError(f"{job.store.dtype.name} codes do not fill the bytes of shape {job.x.shape}")
    cdef int64_t elements = work.outer * work.length * work.inner
    work.slots = 2 * ceil_div(work.length, 2 * work.block)
    work.out = dense_bytes(job.out, elements * work.store.bits // 8)
    work.scales = <uint8_t *>dense_bytes(job.scales, work.outer * work.slots * work.inner)
    if elements == 0:
        return

    work.run = MX_RUN // work.block * work.block
    if work.inner == 1:
        work.pieces = work.outer * ceil_div(work.length, work.run)
    else:
        work.pieces = work.outer * work.slots * ceil_div(work.inner, PANEL)
    work.task_pieces = ceil_div(TASK_ELEMENTS, ceil_div(elements, work.pieces) + PANEL)
    run_tasks(quantize_task, &work, ceil_div(work.pieces, work.task_pieces), threads_for(0.2 * elements),
              4 * (MX_RUN + PANEL))
