from libc.stdint cimport int64_t

from quantemu._kernels.micro cimport GemmKernel
from quantemu._kernels.product cimport MBlock, Product

cdef int64_t usual_row_size(int64_t k) noexcept nogil
cdef int64_t packed_row_size(const Product *product, const GemmKernel *kernel) noexcept nogil
cdef size_t state_size(const Product *product, int rows) noexcept nogil
cdef void pack_rows(const Product *product, const MBlock *m_block, int first, int end) noexcept nogil
cdef void sum_panels(const Product *product, const MBlock *m_block, int64_t column, int columns, void *panel,
                     float *state) noexcept nogil
