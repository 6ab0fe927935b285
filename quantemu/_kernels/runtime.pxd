from libc.stdint cimport int64_t

from quantemu._kernels.micro cimport Kernels

ctypedef void (*Task)(const void *work, int64_t index, char *scratch) noexcept nogil

cdef const Kernels *current_kernels() except NULL
cdef int threads_for(double nanoseconds) noexcept
cdef int run_tasks(Task task, const void *work, int64_t count, int threads, size_t scratch_size) except -1
