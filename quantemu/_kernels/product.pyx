"""From a MatmulJob's operands and sum to a Product."""

cimport numpy as cnp
from libc.stdint cimport int64_t
from libc.string cimport memset

from quantemu._kernels.micro cimport (
    BFLOAT16, BLOCK, FLOAT16, FP32_SUM, MAX_CHUNK, ROUNDED, TRUNCATING, WIDE_OPERANDS, CodeTable, ceil_div
)
from quantemu._kernels.records cimport read_array, read_grid, read_matrix
from quantemu._kernels.runtime cimport current_kernels, narrow_packing

import numpy as np

from quantemu import jobs
from quantemu._kernels.tables import code_table
from quantemu.formats import E4M3, INT4, INT8

cnp.import_array()

cdef dict ACCUMULATORS = {"truncating": TRUNCATING, "fp32": FP32_SUM, "rounded": ROUNDED}
cdef frozenset INTEGERS = frozenset([INT8, INT4])
cdef object IntegerSum = jobs.IntegerSum, CubeSum = jobs.CubeSum, BlockSum = jobs.BlockSum, SplitSum = jobs.SplitSum


cdef const CodeTable *table_of(object dtype, int exponent) except NULL:
    return <const CodeTable *>cnp.PyArray_DATA(code_table(dtype, exponent))


cdef int read_cube(object job, int exponent, Product *product) except -1:
    product.cube.accumulator = ACCUMULATORS[job.sum.accumulator]
    product.cube.bits = job.sum.accumulator_bits if product.cube.accumulator == TRUNCATING else 24
    if not 16 <= product.cube.bits <= 24:
        raise ValueError(f"an accumulator has 16 to 24 bits, not {product.cube.bits}")
    product.cube.narrow = product.a.is_nibble and product.b.is_nibble
    product.cube.a, product.cube.b = table_of(job.a.dtype, 0), table_of(job.b.dtype, exponent)
    return 0


cdef int read_cube_sum(object job, int64_t problems, Product *product, list keep) except -1:
    cdef int64_t pairs = ceil_div(product.k, 2 * BLOCK)
    _, start, a_scales, b_scales, exponent, weight_scales, _ = job.sum
    read_cube(job, exponent, product)
    read_grid(start, 4, problems, 1, product.n, &product.start)
    read_array(a_scales, 1, 4, [problems, product.m, pairs, 2], &product.a_scales)
    read_array(b_scales, 1, 4, [problems, product.n, pairs, 2], &product.b_scales)
    if weight_scales is not None:
        product.weight_table, product.cube.b, product.cube.narrow = product.cube.b, table_of(E4M3, 0), False
        product.weight_scale_type = FLOAT16 if weight_scales.dtype == np.float16 else BFLOAT16
        widened = weight_scales.astype(np.float32)
        keep.append(widened)
        read_grid(widened, 4, 1, ceil_div(product.k, BLOCK), product.n, &product.scales)
    return 0


cdef int read_product(object job, int64_t problems, Product *product, list keep) except -1:
    """Describe all of a job but its steps and store. Copies that the result points to are added to `keep`."""
    cdef int64_t n, k, groups
    memset(product, 0, sizeof(Product))
    a, b, product.m, n, k, total, _, _, _, _ = job
    product.kernels, product.n, product.k = current_kernels(), n, k
    read_matrix(a, &product.a)
    read_matrix(b, &product.b)
    product.floats = a.dtype not in INTEGERS
    kind = type(total)
    if (product.floats != (b.dtype not in INTEGERS) or (kind is not BlockSum and product.floats != (kind is CubeSum))
            or min(product.m, n, k) < 1):
        raise ValueError(f"no {kind.__name__} of {a.dtype.name} by {b.dtype.name} has size {(product.m, k, n)}")
    cdef bint narrow = product.b.is_int4 and (product.a.is_int4 or kind is SplitSum)
    product.packing = narrow_packing() if narrow else WIDE_OPERANDS
    product.width = product.kernels.integer_bytes[<int>product.packing]
    product.chunk = MAX_CHUNK // product.width

    if kind is IntegerSum:
        read_grid(total.bias, 4, problems, 1, n, &product.start)
        read_grid(total.shifts, 4, 1, 1, n, &product.shifts)
    elif kind is CubeSum:
        read_cube_sum(job, problems, product, keep)
    elif kind is BlockSum:
        product.kind, groups = BY_BLOCK, ceil_div(k, SCALE_BLOCK)
        if product.floats:
            read_cube(job, 0, product)
        read_grid(total.start, 4, problems, 1, n, &product.start)
        read_grid(<cnp.ndarray?>total.a_scales, 4, problems, product.m, groups, &product.a_scales)
        read_grid(<cnp.ndarray?>total.b_scales, 4, problems, groups, ceil_div(n, SCALE_BLOCK), &product.b_scales)
    elif kind is SplitSum:
        if total.group not in (GROUP, k):
            raise ValueError(f"a SplitSum's group is {GROUP} or all {k} of k, not {total.group}")
        product.kind, product.one_group, product.saturate = BY_HALVES, total.group >= k, total.saturate
        groups = ceil_div(k, total.group)
        read_grid(total.scales, 4, 1, groups, n, &product.scales)
        read_grid(total.shifts, 4, 1, groups, n, &product.shifts)
    elif not narrow:
        raise ValueError(f"an OffsetSum is of int4 by int4, not {a.dtype.name} by {b.dtype.name}")
    else:
        product.kind, groups = WITH_OFFSETS, ceil_div(k, GROUP)
        read_grid(total.scales, 4, 1, groups, n, &product.scales)
        read_grid(total.offsets, 4, 1, groups, n, &product.offsets)
    return 0
