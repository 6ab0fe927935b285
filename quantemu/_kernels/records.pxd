from libc.stdint cimport int64_t

from quantemu._kernels.micro cimport Array, Encoding, MxRule, Store

cdef int read_array(object given, int width, int rank, int64_t *shape, Array *array) except -1
cdef int read_grid(object given, int width, int64_t problems, int64_t rows, int64_t columns, Array *array) except -1
cdef int read_output(object given, int bits, int64_t problems, int64_t rows, int64_t columns, Array *array) except -1
cdef int read_source(object given, int64_t *shape, Array *array, Encoding *encoding) except -1
cdef int read_store(object given, Store *store) except -1
cdef int read_mx_rule(object given, object dtype, MxRule *rule) except -1
cdef char *dense_bytes(object given, int64_t size) except? NULL
