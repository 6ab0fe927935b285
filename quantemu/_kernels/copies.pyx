"""The driver that moves elements between layouts: any strides, FRACTAL_NZ, and 4-bit codes two to a byte."""

cimport numpy as cnp
from libc.stdint cimport int64_t

from quantemu._kernels.micro cimport (
    CACHE_LINE, PACK_NIBBLES, PANEL, SAME_WIDTH, UNPACK_NIBBLES, Array, Kernels, Repacking, Source,
    ceil_div, element, round_up
)
from quantemu._kernels.records cimport gathered_pitch
from quantemu._kernels.runtime cimport current_kernels, run_tasks, threads_for

cnp.import_array()

cdef extern from * nogil:
    void prefetch "__builtin_prefetch"(const void *)

# A task is large, so that it touches long runs of memory on both sides.
cdef enum:
    TASK_BYTES = 1 << 18  # of x
    FEWEST_TASK_BYTES = 1 << 14
    STRIP_ROWS = 128
    TRANSPOSED_BYTES = 512  # of each column

# Matrices whose rows may be cut into strips. Lengths count units: elements, or pairs of 4-bit codes.
cdef struct Side:
    Array array  # (problem, strip, row, element)
    int64_t problems, rows, length, strip_length
    int per_unit  # elements of the array

cdef struct Work:
    const Kernels *kernels
    Side x, out
    Repacking how
    int width, unit_size  # bytes of an element, and of a unit in x
    int task_rows
    int64_t rows, length, span
    int64_t pitch  # of x's rows in scratch memory; 0 if they are dense already


cdef inline char *locate(const Side *side, int64_t problem, int64_t row, int64_t unit) noexcept nogil:
    return (element(&side.array, problem, unit // side.strip_length, row)
            + unit % side.strip_length * side.per_unit * side.array.stride[3])


cdef inline int left_in_strip(const Side *side, int64_t unit, int64_t end) noexcept nogil:
    return <int>min(end - unit, side.strip_length - unit % side.strip_length)


cdef void join_rows(const Work *work, int64_t problem, int64_t row, int rows, int64_t unit, int64_t end,
                    char *to) noexcept nogil:
    """Make dense rows of part of x."""
    cdef Source x
    cdef int count, line
    x.row_stride, x.column_stride, x.width = work.x.array.stride[2], work.x.array.stride[3], work.width
    while unit < end:
        x.data, count = locate(&work.x, problem, row, unit), left_in_strip(&work.x, unit, end)
        if x.column_stride == x.width:
            for line in range(rows * count * work.unit_size // CACHE_LINE if unit + count < end else 0):
                prefetch(x.data + work.x.array.stride[1] + line * CACHE_LINE)  # the next strip is far away
            work.kernels.copy_rows(SAME_WIDTH, x.data, x.row_stride, rows, count * work.unit_size, to, work.pitch)
        else:
            work.kernels.gather(&x, rows, count * work.x.per_unit, to, work.pitch)
        unit, to = unit + count, to + count * work.unit_size


cdef void copy_task(const void *context, int64_t index, char *scratch) noexcept nogil:
    cdef const Work *work = <const Work *>context
    cdef int64_t spans = ceil_div(work.length, work.span), m_blocks = ceil_div(work.rows, work.task_rows)
    cdef int64_t problem = index // spans // m_blocks, row = index // spans % m_blocks * work.task_rows
    cdef int64_t unit = index % spans * work.span, end = min(unit + work.span, work.length)
    cdef int count, rows = <int>min(<int64_t>work.task_rows, work.rows - row)
    cdef const char *x = scratch if work.pitch else locate(&work.x, problem, row, unit)
    if work.pitch:
        join_rows(work, problem, row, rows, unit, end, scratch)
    while unit < end:
        count = left_in_strip(&work.out, unit, end)
        work.kernels.copy_rows(work.how, x, work.pitch or work.x.array.stride[2], rows, count * work.width,
                               locate(&work.out, problem, row, unit), work.out.array.stride[2])
        unit, x = unit + count, x + count * work.unit_size


cdef int read_side(cnp.ndarray given, int per_unit, Side *side) except -1:
    cdef int last = given.ndim - 1
    if last not in (2, 3) or given.shape[last] % per_unit:
        raise ValueError(f"a copy needs arrays of rank 3 or 4 with whole pairs of codes, not {(<object>given).shape}")
    side.array.data = given.data
    side.array.stride[:] = [given.strides[0], given.strides[1], given.strides[last - 1], given.strides[last]]
    side.problems, side.rows, side.per_unit = given.shape[0], given.shape[last - 1], per_unit
    side.strip_length = given.shape[last] // per_unit
    side.length = side.strip_length * (given.shape[1] if last == 3 else 1)
    return 0


def copy_elements(x, out, bint x_packed=False, bint out_packed=False):
    """Copy the bits of the rows and columns that both arrays have. `reference.copy_elements` gives the rules."""
    cdef Work work
    work.kernels, work.width = current_kernels(), x.itemsize
    work.how = SAME_WIDTH if x_packed == out_packed else PACK_NIBBLES if out_packed else UNPACK_NIBBLES
    read_side(x, 2 if work.how == PACK_NIBBLES else 1, &work.x)
    read_side(out, 2 if work.how == UNPACK_NIBBLES else 1, &work.out)
    if (work.width != out.itemsize or work.width not in (1, 2, 4, 8) or (work.how != SAME_WIDTH and work.width > 1)
            or x.dtype.hasobject or out.dtype.hasobject or work.x.problems != work.out.problems):
        raise ValueError(f"cannot copy {x.dtype} {x.shape} to {out.dtype} {out.shape}")
    work.rows, work.length = min(work.x.rows, work.out.rows), min(work.x.length, work.out.length)
    if not (work.x.problems and work.rows and work.length):
        return
    if not cnp.PyArray_ISWRITEABLE(out) or (out.shape[out.ndim - 1] > 1 and work.out.array.stride[3] != work.width):
        raise ValueError(f"a copy needs writable, dense rows, not shape {out.shape} with strides {out.strides}")

    work.unit_size = work.x.per_unit * work.width
    cdef int64_t size = work.x.problems * work.rows * work.length * work.unit_size
    cdef int64_t task_size = max(<int64_t>FEWEST_TASK_BYTES, min(<int64_t>TASK_BYTES, size // 8))
    cdef int64_t task_rows = task_size // (work.length * work.unit_size)
    cdef bint is_strided = work.x.array.stride[3] != work.width
    if is_strided:
        task_rows = TRANSPOSED_BYTES // work.width
    elif x.ndim + out.ndim > 6:
        task_rows = STRIP_ROWS
    work.task_rows = <int>max(1, min(task_rows, work.rows))
    work.span = min(work.length, round_up(task_size // (work.task_rows * work.unit_size), PANEL))
    work.pitch = gathered_pitch(work.span * work.unit_size) if is_strided or x.ndim == 4 else 0
    cdef int64_t tasks = work.x.problems * ceil_div(work.rows, work.task_rows) * ceil_div(work.length, work.span)
    run_tasks(copy_task, &work, tasks, threads_for(0.05 * size), work.task_rows * work.pitch)
