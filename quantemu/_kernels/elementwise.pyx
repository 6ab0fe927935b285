"""Drivers that take an array through steps, tile by tile: to store it, or to find its extremes."""

cimport numpy as cnp
from libc.stdint cimport INT32_MAX, INT32_MIN, int32_t, int64_t
from libc.string cimport memcpy

from quantemu._kernels.epilogue cimport (
    FINISH_ROWS, TILE_VALUES, Epilogue, Program, Tile, apply_program, combine, finish_tile, read_epilogue, read_steps
)
from quantemu._kernels.micro cimport DIVIDE, MULTIPLY, PANEL, Array, Kernels, Source, ceil_div, element, round_up
from quantemu._kernels.records cimport (
    GATHERED_ROWS, TASK_VALUES, Input,
    dense_bytes, gathered, gathered_pitch, is_transposed, moved, read_input, read_output, source_at
)
from quantemu._kernels.runtime cimport current_kernels, run_tasks, threads_for

import numpy as np

from quantemu import jobs

cnp.import_array()

cdef object ConvertJob = jobs.ConvertJob, RowQuantize = jobs.RowQuantize

cdef enum:
    MAGNITUDE = 0x7FFFFFFF
    INFINITY_BITS = 0x7F800000
    NAN_BITS = 0x7FC00000

cdef struct Work

# Takes the rows of a tile from its column to `end`. `x` starts at the tile's corner.
ctypedef void (*RowsFunction)(const Work *work, Source x, Tile tile, int64_t end) noexcept nogil

cdef struct Work:
    const Kernels *kernels
    int64_t shape[3]
    Input x
    RowsFunction function
    Program measured  # the steps before extremes are found
    Epilogue epilogue  # of an ExtremesJob, only `out`, for the extremes of each row's groups
    int64_t group  # columns that share their extremes
    # A task is a span of columns of an M block. With row_ends, `m_blocks` lists their (problem, row, rows).
    int64_t span, m_block_count
    int task_rows, tile_rows
    const int64_t *m_blocks
    size_t gathered_size  # 0 unless x is transposed
    # RowQuantize
    Program scale, multiplier
    bint multiplies
    Array scales


cdef void m_block_task(const void *context, int64_t index, char *scratch) noexcept nogil:
    cdef const Work *work = <const Work *>context
    cdef int64_t spans = ceil_div(work.shape[2], work.span)
    cdef int64_t m_block = index // spans, column = index % spans * work.span
    cdef int64_t in_problem = ceil_div(work.shape[1], work.task_rows), end = min(column + work.span, work.shape[2])
    cdef int64_t problem = m_block // in_problem, row = m_block % in_problem * work.task_rows
    cdef int done = 0, rows = <int>min(<int64_t>work.task_rows, work.shape[1] - row)
    if work.m_blocks:
        problem, row, rows = work.m_blocks[3 * m_block], work.m_blocks[3 * m_block + 1], work.m_blocks[3 * m_block + 2]
    cdef Source x = source_at(&work.x, 0 if work.m_blocks else problem, row, column)
    if work.gathered_size:
        x = gathered(work.kernels, x, rows, end - column, scratch)
    cdef Tile tile = Tile(problem, row, column, 0, 0, <float *>(scratch + work.gathered_size))
    while done < rows:
        tile.row, tile.rows = row + done, min(work.tile_rows, rows - done)
        work.function(work, moved(x, done, 0), tile, end)
        done += tile.rows


cdef inline void load_next(const Work *work, Source *x, Tile *tile, int64_t end) noexcept nogil:
    tile.columns = <int>min(<int64_t>TILE_VALUES, end - tile.column)
    work.kernels.load_tile(x, tile.rows, tile.columns, tile.values)
    x[0] = moved(x[0], 0, tile.columns)


cdef void convert_rows(const Work *work, Source x, Tile tile, int64_t end) noexcept nogil:
    while tile.column < end:
        load_next(work, &x, &tile, end)
        finish_tile(work.kernels, &work.epilogue, &tile)
        tile.column += tile.columns


cdef void measure(const Work *work, Source x, Tile tile, int64_t end, bint keeps_tiles, int32_t *ranks) noexcept nogil:
    """Find the highest and the lowest rank in each group of each row. `ranks` has those of whole rows."""
    cdef int64_t groups = ceil_div(work.shape[2], work.group), group
    cdef int r, at, count
    cdef int32_t *pair
    while tile.column < end:
        load_next(work, &x, &tile, end)
        apply_program(work.kernels, &work.measured, &tile)
        for r in range(tile.rows):
            at, group = 0, tile.column // work.group
            while at < tile.columns:
                pair = ranks + 2 * (r * groups + group)
                if tile.column + at == group * work.group:
                    pair[0], pair[1] = INT32_MIN, INT32_MAX
                group += 1
                count = <int>min(<int64_t>tile.columns, group * work.group - tile.column) - at
                work.kernels.widen_extremes(tile.values + r * round_up(tile.columns, PANEL) + at, count, pair)
                at += count
        tile.column += tile.columns
        tile.values += keeps_tiles * TILE_VALUES


cdef void measure_rows(const Work *work, Source x, Tile tile, int64_t end) noexcept nogil:
    measure(work, x, tile, end, False, <int32_t *>element(&work.epilogue.out, tile.problem, tile.row, 0))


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


cdef void quantize_rows(const Work *work, Source x, Tile tile, int64_t end) noexcept nogil:
    """Scratch holds a tile of one row for the rows' scales, and then every tile of the rows."""
    cdef int32_t ranks[2 * FINISH_ROWS]
    cdef float *scales = tile.values
    tile.values += PANEL
    measure(work, x, tile, end, True, ranks)
    from_amax(work, &work.scale, ranks, tile.rows, <int32_t *>scales)
    memcpy(element(&work.scales, tile.problem, 0, tile.row), scales, 4 * tile.rows)
    if work.multiplies:
        from_amax(work, &work.multiplier, ranks, tile.rows, <int32_t *>scales)
    while tile.column < end:
        tile.columns = <int>min(<int64_t>TILE_VALUES, end - tile.column)
        combine(work.kernels, MULTIPLY if work.multiplies else DIVIDE, scales, 1, 0, &tile)
        finish_tile(work.kernels, &work.epilogue, &tile)
        tile.column += tile.columns
        tile.values += TILE_VALUES


cdef int list_m_blocks(object row_ends, Work *work, list keep) except -1:
    cdef int64_t start = 0, problem, end, row
    cdef list m_blocks = []
    for problem, end in enumerate(row_ends.tolist()):
        if work.shape[0] != 1 or not start <= end <= work.shape[1]:
            raise ValueError(f"row_ends must rise to at most the {work.shape[1]} rows of one matrix, not {row_ends}")
        for row in range(start, end, work.task_rows):
            m_blocks += [problem, row, min(<int64_t>work.task_rows, end - row)]
        start = end
    cdef cnp.ndarray table = np.array(m_blocks, np.int64)
    keep.append(table)
    work.m_blocks, work.m_block_count = <int64_t *>table.data, len(m_blocks) // 3
    return 0


cdef void cut_into_tasks(Work *work, int64_t group) noexcept:
    """Choose the tasks' rows and columns, without splitting a group of columns."""
    cdef int64_t m = work.shape[1], n = max(work.shape[2], 1), pitch = round_up(n, PANEL)
    cdef bint gathers = is_transposed(&work.x.first)
    work.group, work.m_blocks = max(1, min(group, n)), NULL
    work.tile_rows = <int>max(1, TILE_VALUES // pitch)
    # Small inputs get small tasks, so that every thread has some.
    cdef int64_t values = max(<int64_t>2 * TILE_VALUES, min(<int64_t>TASK_VALUES, work.shape[0] * m * pitch // 8))
    cdef int64_t rows = round_up(values // pitch, work.tile_rows)
    if gathers:
        rows = GATHERED_ROWS if GATHERED_ROWS * work.group <= TASK_VALUES else GATHERED_ROWS // 4
    rows = max(1, min(m, rows))
    work.task_rows, work.span = <int>rows, min(n, round_up(ceil_div(values, rows), round_up(work.group, PANEL)))
    work.gathered_size = gathers * rows * gathered_pitch(work.span * work.x.first.width)


cdef int run(RowsFunction function, Work *work, int64_t tiles) except -1:
    """`tiles` is how many tiles of values a task holds at a time."""
    cdef int steps = work.measured.count + work.epilogue.program.count
    cdef int64_t in_problem = ceil_div(work.shape[1], work.task_rows)
    cdef int64_t m_blocks = work.m_block_count if work.m_blocks else work.shape[0] * in_problem
    cdef double values = 1.0 * work.shape[0] * work.shape[1] * round_up(work.shape[2], PANEL)
    work.kernels, work.function = current_kernels(), function
    return run_tasks(m_block_task, work, m_blocks * ceil_div(work.shape[2], work.span),
                     threads_for(0.1 * max(2, steps) * values), work.gathered_size + 4 * (PANEL + tiles * TILE_VALUES))


def convert(job):
    """Carry out a ConvertJob."""
    cdef Work work
    cdef list keep = []
    x, steps, store, out, row_ends, dtype = job
    read_input(x, dtype, work.shape, &work.x)
    cdef int64_t matrices = work.shape[0], m = work.shape[1], n = work.shape[2]
    cdef int64_t problems = matrices if row_ends is None else len(row_ends)
    cdef bint by_rows = type(store) is RowQuantize
    cut_into_tasks(&work, n if by_rows else PANEL)
    read_steps(steps if by_rows else (), problems, m, n, &work.measured, keep)
    if by_rows:
        read_steps(store.scale, 1, 1, 1, &work.scale, keep)
        read_steps(store.multiplier or (), 1, 1, 1, &work.multiplier, keep)
        read_output(store.scales[:, None], 32, matrices, 1, m, &work.scales)
        work.multiplies = store.multiplier is not None
        job = ConvertJob(x, store.steps, store.cast, out)
    read_epilogue(job, problems, matrices, m, n, &work.epilogue, keep)
    if row_ends is not None:
        list_m_blocks(row_ends, &work, keep)
    if by_rows:
        run(quantize_rows, &work, ceil_div(n, TILE_VALUES))
    else:
        run(convert_rows, &work, 1)


def extremes(job):
    """Carry out an ExtremesJob."""
    cdef Work work
    cdef list keep = []
    cdef int64_t tile_rows, group, problem, tile, span, row
    read_input(job.x, None, work.shape, &work.x)
    cdef int64_t problems = work.shape[0], m = work.shape[1], n = work.shape[2]
    read_steps(job.steps, problems, m, n, &work.measured, keep)
    tile_rows, group = job.tile
    if tile_rows < 1 or group < 1 or (group < n and group % PANEL):
        raise ValueError(f"a tile must span whole rows or a multiple of {PANEL} columns, not {job.tile}")
    cdef int64_t spans = ceil_div(n, group), tiles = problems * ceil_div(m, tile_rows) * spans
    cdef char *out = dense_bytes(job.out, 8 * tiles)
    by_row = np.empty((problems, m, 2 * spans), np.int32)
    read_output(by_row, 32, problems, m, 2 * spans, &work.epilogue.out)
    work.epilogue.program.count = 0
    cut_into_tasks(&work, group)
    run(measure_rows, &work, 1)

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
