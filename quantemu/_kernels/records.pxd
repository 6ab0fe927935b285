from libc.stdint cimport int64_t

from quantemu._kernels.micro cimport Array, Encoding, Kernels, Matrix, MxRule, Step, Store

cdef enum:
    MAX_STEPS = 8

cdef struct Program:
    int count
    Step steps[MAX_STEPS]

cdef int read_array(object given, int width, int rank, int64_t *shape, Array *array) except -1
cdef int read_grid(object given, int width, int64_t problems, int64_t rows, int64_t columns, Array *array) except -1
cdef int read_output(object given, int bits, int64_t problems, int64_t rows, int64_t columns, Array *array) except -1
cdef int read_source(object given, int64_t *shape, Array *array, Encoding *encoding) except -1
cdef int read_matrix(object operand, Matrix *matrix) except -1
cdef int check_reach(const Matrix *matrix, int64_t size, int64_t lines, int64_t k) except -1
cdef int read_steps(tuple steps, int64_t problems, int64_t m, int64_t n, Program *program, list keep) except -1
cdef int read_store(object given, Store *store) except -1
cdef int read_mx_rule(object given, object dtype, MxRule *rule) except -1
cdef char *dense_bytes(object given, int64_t size) except? NULL


cdef inline void apply_program(const Kernels *kernels, const Program *program, int64_t problem, int64_t row,
                               int64_t column, int rows, int columns, float *tile) noexcept nogil:
    cdef int i
    for i in range(program.count):
        kernels.apply_step(&program.steps[i], problem, row, column, rows, columns, tile)
