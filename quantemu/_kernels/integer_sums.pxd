from libc.stdint cimport int64_t

from quantemu._kernels.product cimport Band, Product

cdef int64_t usual_row_size(int64_t k) noexcept nogil
cdef int64_t packed_row_size(const Product *product) noexcept nogil
cdef size_t state_size(const Product *product, int rows) noexcept nogil
cdef void pack_rows(const Product *product, const Band *band, int first, int end) noexcept nogil
cdef bint is_streamed(const Product *product, int64_t rows) noexcept nogil
cdef void stream_panels(const Product *product, const Band *band, int64_t column, int panels,
                        float *state) noexcept nogil
cdef void sum_panel(const Product *product, const Band *band, int64_t column, int columns, void *panel,
                    float *state) noexcept nogil
