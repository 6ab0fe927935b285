from libc.stdint cimport int64_t

from quantemu._kernels.micro cimport CACHE_LINE, Array, Kernels, MxRule, Source, Store, round_up

cdef enum:
    TASK_VALUES = 1 << 17  # of x
    GATHERED_ROWS = 256  # of a task, if x is transposed, so that each column is a long run of memory

# A job's x. `first` describes the rows of its first problem.
cdef struct Input:
    Source first
    ptrdiff_t problem_stride

cdef int read_array(object given, int width, int rank, int64_t *shape, Array *array) except -1
cdef int read_grid(object given, int width, int64_t problems, int64_t rows, int64_t columns, Array *array) except -1
cdef int read_output(object given, int bits, int64_t problems, int64_t rows, int64_t columns, Array *array) except -1
cdef int read_input(object given, object dtype, int64_t *shape, Input *x) except -1
cdef int read_store(object given, Store *store) except -1
cdef int read_mx_rule(object given, object dtype, MxRule *rule) except -1
cdef char *dense_bytes(object given, int64_t size) except? NULL


cdef inline Source moved(Source source, int64_t rows, int64_t columns) noexcept nogil:
    source.data += rows * source.row_stride + columns * source.column_stride
    return source


cdef inline Source source_at(const Input *x, int64_t problem, int64_t row, int64_t column) noexcept nogil:
    cdef Source source = moved(x.first, row, column)
    source.data += problem * x.problem_stride
    return source


cdef inline bint is_transposed(const Source *source) noexcept nogil:
    return source.row_stride == source.width and source.column_stride not in (0, source.width)


cdef inline int64_t gathered_pitch(int64_t row_size) noexcept nogil:
    """The extra cache line keeps the rows from all falling into the same sets of the cache."""
    return round_up(row_size, CACHE_LINE) + CACHE_LINE


cdef inline Source gathered(const Kernels *kernels, Source source, int rows, int64_t columns,
                            char *memory) noexcept nogil:
    """Copy rows of any strides to `memory`, and return the copy, whose rows are dense."""
    cdef int64_t pitch = gathered_pitch(columns * source.width)
    kernels.gather(&source, rows, columns, memory, pitch)
    source.data, source.row_stride, source.column_stride = memory, pitch, source.width
    return source
