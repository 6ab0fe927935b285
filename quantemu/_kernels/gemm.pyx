"""The matmul driver.

Rows are cut into M blocks, and each gets a kernel from the code path's table. As many M blocks as fit are packed
into the workspace, as packed A. Then each task multiplies one of them by a span of panels over all of k, and runs the
epilogue. No output is shared, so threads change no bit.
"""

cimport numpy as cnp
from libc.stdint cimport int64_t, uint64_t, uintptr_t

from quantemu._kernels cimport float_sums, integer_sums
from quantemu._kernels.epilogue cimport FINISH_ROWS, Epilogue, Tile, finish_tile, read_epilogue
from quantemu._kernels.micro cimport MR, PANEL, RAW, GemmKernel, GemmShape, Kernels, Matrix, ceil_div, round_up
from quantemu._kernels.product cimport (
    WHOLE, Location, MBlock, Product, gemv_segment, locate, located, packed_rows, read_product, read_row_ends
)
from quantemu._kernels.runtime cimport current_kernels, run_tasks, threads_for

import numpy as np

from quantemu.formats import INT4, INT8

cnp.import_array()

cdef enum:
    PACKED_A_BYTES = 16 << 20  # of packed rows; it also keeps a task short enough for Ctrl-C
    MOST_M_BLOCKS = 256
    MC = 1032  # packed rows whose running sums for one panel still fit a small L2 cache
    SMALLEST_MC = 48  # below this, packing a panel again costs more than idle threads do
    TASKS_PER_THREAD = 8
    WIDEST_SPAN = 32
    NZ_SPAN = 4  # of the kernels that pack their weights
    PACK_ROWS = 12
    ALIGNMENT = 64

cdef struct PackedA:
    int count, tallest
    int64_t tasks
    size_t scratch_size
    MBlock m_blocks[MOST_M_BLOCKS]

cdef struct Work:
    Product product
    Epilogue epilogue
    int64_t problems
    Location *a
    Location *b
    int64_t *row_ends  # NULL if each problem has all m rows
    const GemmKernel *forced  # or NULL
    uint64_t kernels_run  # a bit for each place in the table
    PackedA packed_a


cdef int64_t packed_a_size(int64_t row_size, double rows) noexcept:
    return <int64_t>min(rows * row_size, <double>max(<int64_t>PACKED_A_BYTES, row_size))


def workspace_size(dtype, rows, k):
    """Return the bytes that `matmul` needs to pack a left operand of this dtype, on any code path."""
    cdef int64_t length = min(k, 1 << 56), size = float_sums.packed_row_size(length)
    if dtype is INT8 or dtype is INT4:
        size = integer_sums.usual_row_size(length)
    return packed_a_size(round_up(size, ALIGNMENT), min(rows, 1 << 56)) + ALIGNMENT


cdef bint applies(const GemmKernel *kernel, const Work *work, int64_t problem, int64_t row, int64_t rows,
                  bint must_pay) noexcept:
    cdef const Product *product = &work.product
    cdef Matrix a = located(product.a, work.a[problem]), b = located(product.b, work.b[problem])
    cdef GemmShape shape = GemmShape(product.operands, product.kind == WHOLE, gemv_segment(product), &product.cube,
                                     &a, &b, row, packed_rows(product, rows), product.k)
    return kernel.applies(&shape) and (not must_pay or kernel.pays == NULL or kernel.pays(&shape))


cdef int choose_kernel(const Work *work, int64_t problem, int64_t row, int64_t rows) except -1:
    """Return the place in the table of the kernel for an M block."""
    cdef const Product *product = &work.product
    cdef int place = 0
    while product.kernels.gemm[place] != NULL:
        if (work.forced == NULL or work.forced == product.kernels.gemm[place]) and applies(
                product.kernels.gemm[place], work, problem, row, rows, work.forced == NULL):
            return place
        place += 1
    raise ValueError(f"the kernel {work.forced.name.decode()} does not apply to this job")


cdef inline size_t state_size(const Product *product, int rows) noexcept nogil:
    return float_sums.state_size(product, rows) if product.floats else integer_sums.state_size(product, rows)


cdef int64_t widest_row(const Work *work) noexcept:
    """The most bytes that a row takes when packed, whichever kernel its M block gets."""
    cdef const Product *product = &work.product
    cdef const GemmKernel *kernel
    cdef int64_t size = float_sums.packed_row_size(product.k) if product.floats else 0
    cdef int place = 0
    while not product.floats and product.kernels.gemm[place] != NULL:
        kernel = product.kernels.gemm[place]
        if kernel.integer.gemv != NULL or applies(kernel, work, 0, 0, 1, False):  # the rest treat all M blocks alike
            size = max(size, integer_sums.packed_row_size(product, kernel))
        place += 1
    return round_up(size, ALIGNMENT)


cdef void pack_task(const void *context, int64_t index, char *_scratch) noexcept nogil:
    cdef const Work *work = <const Work *>context
    cdef int64_t parts = ceil_div(work.packed_a.tallest, PACK_ROWS)
    cdef const MBlock *m_block = &work.packed_a.m_blocks[index // parts]
    cdef int first = <int>(index % parts) * PACK_ROWS, end = min(first + PACK_ROWS, m_block.rows)
    if work.product.floats:
        float_sums.pack_rows(&work.product, m_block, first, end)
    else:
        integer_sums.pack_rows(&work.product, m_block, first, end)


cdef void multiply_task(const void *context, int64_t index, char *scratch) noexcept nogil:
    cdef const Work *work = <const Work *>context
    cdef const Product *product = &work.product
    cdef const MBlock *m_block = &work.packed_a.m_blocks[work.packed_a.count - 1]
    while m_block.first_task > index:
        m_block -= 1
    cdef int64_t column = (index - m_block.first_task) * m_block.span * PANEL
    cdef int columns = <int>min(<int64_t>m_block.span * PANEL, product.n - column), panel, part
    cdef char *state = scratch + m_block.kernel.panel_size
    if product.floats:
        float_sums.sum_panels(product, m_block, column, columns, scratch, <float *>state)
    else:
        integer_sums.sum_panels(product, m_block, column, columns, scratch, <float *>state)

    cdef Tile tile
    for panel in range(ceil_div(columns, PANEL)):
        for part in range(ceil_div(m_block.rows, FINISH_ROWS)):
            tile = Tile(m_block.problem, m_block.row + part * FINISH_ROWS, column + panel * PANEL,
                        min(<int>FINISH_ROWS, m_block.rows - part * FINISH_ROWS),
                        min(<int>PANEL, columns - panel * PANEL), <float *>state + part * FINISH_ROWS * PANEL)
            finish_tile(product.kernels, &work.epilogue, &tile)
        state += state_size(product, m_block.rows)


cdef int choose_span(const Product *product, const MBlock *m_block, int64_t problems, int threads) noexcept:
    """Few rows read a matrix across panels, so their tasks are wide, and come in a multiple of the threads."""
    cdef int64_t panels = ceil_div(product.n, PANEL)
    cdef bint is_nz = product.b.block != 0
    if m_block.kernel.integer.gemv != NULL:
        if product.b.k_is_inner != is_nz:  # each panel is one long run already
            return 1
    elif m_block.rows > m_block.kernel.span_rows or (product.b.k_is_inner and not is_nz):
        return 1
    elif is_nz:
        return NZ_SPAN if problems * panels >= NZ_SPAN * TASKS_PER_THREAD * threads else 1
    return <int>ceil_div(panels, round_up(ceil_div(panels, WIDEST_SPAN), threads))


cdef int add_m_block(Work *work, int64_t problem, int64_t row, int rows, char *packed, int threads) except -1:
    cdef const Product *product = &work.product
    cdef PackedA *packed_a = &work.packed_a
    cdef MBlock *m_block = &packed_a.m_blocks[packed_a.count]
    cdef int place = choose_kernel(work, problem, row, rows)
    work.kernels_run |= <uint64_t>1 << place
    m_block[0] = MBlock(problem, row, work.a[problem], work.b[problem], product.kernels.gemm[place], rows, 1,
                        packed_a.tasks, packed)
    m_block.span = choose_span(product, m_block, work.problems, threads)
    packed_a.count, packed_a.tallest = packed_a.count + 1, max(packed_a.tallest, rows)
    packed_a.tasks += ceil_div(product.n, m_block.span * PANEL)
    packed_a.scratch_size = max(packed_a.scratch_size,
                                m_block.kernel.panel_size + m_block.span * state_size(product, rows))
    return 0


cdef inline void clear_packed_a(PackedA *packed_a) noexcept:
    packed_a.count = packed_a.tallest = packed_a.tasks = packed_a.scratch_size = 0


cdef int pack_and_multiply(Work *work, int threads) except -1:
    cdef double elements = <double>work.packed_a.count * work.packed_a.tallest * work.product.k
    cdef int packers = threads if work.product.floats else min(threads, threads_for(elements / 4))
    run_tasks(pack_task, work, work.packed_a.count * ceil_div(work.packed_a.tallest, PACK_ROWS), packers, 0)
    run_tasks(multiply_task, work, work.packed_a.tasks, threads, work.packed_a.scratch_size)
    clear_packed_a(&work.packed_a)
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
    work.b, work.forced = work.a + problems, NULL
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
    cdef int64_t problem, row, end, total_rows = 0, busy = 0
    work.kernels_run = 0
    for problem in range(work.problems):
        row, end = rows_of(work, problem)
        total_rows, busy = total_rows + end - row, busy + (row < end)

    if not total_rows:
        return 0
    cdef int64_t pitch = widest_row(work), size = packed_a_size(pitch, total_rows), used = 0
    if workspace is None or not holds(workspace, size + ALIGNMENT):
        workspace = np.empty(size + ALIGNMENT, np.uint8)
    cdef char *packed = <char *>cnp.PyArray_DATA(workspace)
    packed += (-<uintptr_t>packed) % ALIGNMENT

    # Packing a panel costs about as much as multiplying it by eight rows.
    cdef double products = (total_rows + 8.0 * busy) * product.n * product.k
    cdef int threads = threads_for(products / (50 if product.floats else 400))
    cdef int64_t most_rows = min(MC // (1 + product.split), max(1, PACKED_A_BYTES // pitch)), parts, rows
    if threads > 1:
        parts = ceil_div(TASKS_PER_THREAD * threads, ceil_div(product.n, PANEL))
        most_rows = min(most_rows, max(<int64_t>SMALLEST_MC, round_up(ceil_div(total_rows, parts), MR)))

    clear_packed_a(&work.packed_a)
    for problem in range(work.problems):
        row, end = rows_of(work, problem)
        while row < end:
            rows = round_up(ceil_div(end - row, ceil_div(end - row, most_rows)), MR)
            rows = min(rows, most_rows, end - row)
            if work.packed_a.count == MOST_M_BLOCKS or used + rows * pitch > size:
                pack_and_multiply(work, threads)
                used = 0
            add_m_block(work, problem, row, <int>rows, packed + used, threads)
            used += rows * pitch
            row += rows
    if work.packed_a.count:
        pack_and_multiply(work, threads)
    return 0


cdef dict places(const Kernels *kernels):
    """Return each kernel's place in the table by name, without those that the code path overrides."""
    cdef dict found = {}
    cdef int place = 0
    while kernels.gemm[place] != NULL:
        found.setdefault(kernels.gemm[place].name.decode(), place)
        place += 1
    return found


def gemm_kernels():
    """Return the (MR, NR, KC) of each of this code path's kernels by name, the preferred first."""
    cdef const Kernels *kernels = current_kernels()
    cdef int place
    return {name: (kernels.gemm[place].mr, kernels.gemm[place].nr, kernels.gemm[place].kc)
            for name, place in places(kernels).items()}


def kernels_for(job):
    """Return the names of the kernels that can be forced on a job."""
    cdef Work work
    cdef int64_t problem, row, end
    cdef int place
    cdef list keep = []
    decode(job, &work, keep)
    found = places(work.product.kernels)
    for problem in range(work.problems):
        row, end = rows_of(&work, problem)
        found = {name: place for name, place in found.items()
                 if applies(work.product.kernels.gemm[place], &work, problem, row, end - row, False)}
    return list(found)


def matmul(job, workspace=None, kernel=None):
    """Carry out a MatmulJob, and return the names of the kernels that ran. `kernel` names one to force.

    `workspace` is a byte array of `workspace_size`; without one, it is allocated.
    """
    cdef Work work
    cdef list keep = [], names = []
    cdef int place = 0
    decode(job, &work, keep)
    if kernel is not None:
        work.forced = work.product.kernels.gemm[<int>places(work.product.kernels)[kernel]]
    run(&work, workspace)
    while work.kernels_run >> place:
        if work.kernels_run >> place & 1:
            names.append(work.product.kernels.gemm[place].name.decode())
        place += 1
    return names
