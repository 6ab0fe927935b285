"""From a MatmulJob's operands and sum to a Product."""

cimport numpy as cnp
from libc.stdint cimport int64_t, uint8_t
from libc.string cimport memset

from quantemu._kernels.micro cimport (
    BFLOAT16, BLOCK, FLOAT16, FP4_OPERANDS, FP8_OPERANDS, FP32_SUM, INT4_OPERANDS, INT8_OPERANDS, ROUNDED, TRUNCATING,
    CodeTable, Matrix, ceil_div
)
from quantemu._kernels.records cimport read_array, read_grid
from quantemu._kernels.runtime cimport current_kernels

import numpy as np

from quantemu import jobs
from quantemu._kernels.tables import code_table
from quantemu.formats import E4M3, ELEMENTS, INT4, INT8

cnp.import_array()

cdef enum:
    LONGEST_GROUP = 1 << 20  # so many products of int8 by int4 cannot overflow int32

cdef int SCALE_BLOCK = jobs.SCALE_BLOCK, OFFSET_GROUP = jobs.OFFSET_GROUP
cdef dict ACCUMULATORS = {"truncating": TRUNCATING, "fp32": FP32_SUM, "rounded": ROUNDED}
cdef frozenset INTEGERS = frozenset([INT8, INT4])
cdef object IntegerSum = jobs.IntegerSum, CubeSum = jobs.CubeSum, BlockSum = jobs.BlockSum
cdef object ChainSum = jobs.ChainSum, SplitSum = jobs.SplitSum


cdef int read_matrix(object operand, Matrix *matrix) except -1:
    """Describe an Operand, all but its data and starts."""
    (_, dtype, matrix.bits, _, matrix.k_is_inner,
     matrix.outer_stride, matrix.inner_stride, matrix.block, matrix.block_stride) = operand
    matrix.is_nibble = ELEMENTS[dtype].bits == 4
    matrix.is_int4 = dtype is INT4
    if matrix.block < 0 or matrix.bits not in (8, 8 - 4 * matrix.is_nibble):
        raise ValueError(f"no operand has {dtype.name} codes in {matrix.bits} bits and blocks of {matrix.block}")
    return 0


cdef int check_reach(const Matrix *matrix, int64_t size, int64_t lines, int64_t k) except -1:
    """Refuse a matrix that has a code outside `size` bytes. Doubles cannot overflow, and are exact where it counts."""
    cdef int64_t last = (k if matrix.k_is_inner else lines) - 1, block = matrix.block if matrix.block else last + 1
    cdef double outer = <double>((lines if matrix.k_is_inner else k) - 1) * matrix.outer_stride
    cdef double lowest = 0, highest = 0, at
    cdef int64_t inner, last_block = last // block * block
    # A position is linear within a block and across blocks, so its extremes are at these corners.
    for inner in (min(last, block - 1), max(last_block - 1, 0), last_block, last):
        at = <double>(inner // block) * matrix.block_stride + <double>(inner % block) * matrix.inner_stride
        lowest, highest = min(lowest, at), max(highest, at)
    lowest += matrix.start + min(outer, 0.0)
    highest += matrix.start + max(outer, 0.0)
    if lowest < 0 or highest >= size * (8 // matrix.bits):
        raise ValueError(f"an operand reaches codes {lowest:.0f} to {highest:.0f} of a buffer of {size} bytes")
    return 0


cdef const CodeTable *table_of(object dtype, int exponent) except NULL:
    cdef cnp.ndarray table = code_table(dtype, exponent)
    assert cnp.PyArray_NBYTES(table) == sizeof(CodeTable), "tables.py and kernels.h differ"
    return <const CodeTable *>table.data


cdef int read_cube(object job, int exponent, Product *product) except -1:
    product.cube.accumulator = ACCUMULATORS[job.sum.accumulator]
    product.cube.bits = job.sum.accumulator_bits if product.cube.accumulator == TRUNCATING else 24
    if not 16 <= product.cube.bits <= 24:
        raise ValueError(f"an accumulator has 16 to 24 bits, not {product.cube.bits}")
    product.operands = FP4_OPERANDS if product.a.is_nibble and product.b.is_nibble else FP8_OPERANDS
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
        product.weight_table, product.cube.b, product.operands = product.cube.b, table_of(E4M3, 0), FP8_OPERANDS
        product.weight_scale_type = FLOAT16 if weight_scales.dtype == np.float16 else BFLOAT16
        widened = weight_scales.astype(np.float32)
        keep.append(widened)
        read_grid(widened, 4, problems, ceil_div(product.k, BLOCK), product.n, &product.scales)
    return 0


cdef int read_chain(object total, int64_t problems, Product *product) except -1:
    cdef int64_t group = total.group
    if not (product.b.is_int4 and 0 < group <= LONGEST_GROUP):
        raise ValueError(f"a {type(total).__name__} needs an int4 b and groups of 1 to {LONGEST_GROUP}, not {group}")
    product.kind, product.saturate, product.split = CHAINED, total.saturate, type(total) is SplitSum
    product.wide = product.split and total.wide
    product.corrected = product.split and total.correction is not None
    if product.corrected:
        read_grid(total.correction, 4, problems, 1, product.n, &product.start)
    product.by_segment = product.wide or group < SHORTEST_GROUP or SHORTEST_KC % group != 0
    if product.by_segment:
        product.segment = group
    else:
        product.group = <int>group
    read_grid(<cnp.ndarray?>total.scales, 4, problems, ceil_div(product.k, group), product.n, &product.scales)
    return read_grid(total.shifts, 4, problems, ceil_div(product.k, group), product.n, &product.shifts)


cdef int read_product(object job, int64_t problems, Product *product, list keep) except -1:
    """Describe all of a job but its steps and store. Copies that the result points to are added to `keep`."""
    cdef int64_t n, k, groups
    memset(product, 0, sizeof(Product))
    a, b, product.m, n, k, total = job.a, job.b, job.m, job.n, job.k, job.sum
    product.kernels, product.n, product.k = current_kernels(), n, k
    read_matrix(a, &product.a)
    read_matrix(b, &product.b)
    product.floats = a.dtype not in INTEGERS
    kind = type(total)
    if (product.floats != (b.dtype not in INTEGERS) or (kind is not BlockSum and product.floats != (kind is CubeSum))
            or min(product.m, n, k) < 1):
        raise ValueError(f"no {kind.__name__} of {a.dtype.name} by {b.dtype.name} has size {(product.m, k, n)}")
    product.operands = INT4_OPERANDS if product.b.is_int4 and (product.a.is_int4 or kind is SplitSum) else INT8_OPERANDS
    product.segment = k

    if kind is IntegerSum:
        read_grid(total.bias, 4, problems, 1, n, &product.start)
        read_grid(total.shifts, 4, problems, 1, n, &product.shifts)
    elif kind is CubeSum:
        read_cube_sum(job, problems, product, keep)
    elif kind is BlockSum:
        product.kind, product.group, groups = BY_BLOCK, SCALE_BLOCK, ceil_div(k, SCALE_BLOCK)
        if product.floats:
            read_cube(job, 0, product)
        read_grid(total.start, 4, problems, 1, n, &product.start)
        read_grid(<cnp.ndarray?>total.a_scales, 4, problems, product.m, groups, &product.a_scales)
        read_grid(<cnp.ndarray?>total.b_scales, 4, problems, groups, ceil_div(n, SCALE_BLOCK), &product.b_scales)
    elif kind is ChainSum or kind is SplitSum:
        read_chain(total, problems, product)
    elif product.operands != INT4_OPERANDS:
        raise ValueError(f"an OffsetSum is of int4 by int4, not {a.dtype.name} by {b.dtype.name}")
    else:
        product.kind, product.group, groups = WITH_OFFSETS, OFFSET_GROUP, ceil_div(k, OFFSET_GROUP)
        read_grid(total.scales, 4, problems, groups, n, &product.scales)
        read_grid(total.offsets, 4, problems, groups, n, &product.offsets)
    return 0


cdef cnp.ndarray read_integers(object given, int64_t count):
    """Return `count` aligned, dense int64."""
    cdef cnp.ndarray values = cnp.PyArray_FROM_OTF(given, cnp.NPY_INT64, cnp.NPY_ARRAY_CARRAY_RO)
    return values if cnp.PyArray_SIZE(values) == count else np.broadcast_to(values, count).copy()


cdef int locate(object operand, Matrix matrix, int64_t problems, int64_t lines, int64_t k, Location *to) except -1:
    """Find each problem's matrix, and check that it lies within its buffer."""
    cdef cnp.ndarray buffer, starts = read_integers(operand.starts, problems)
    cdef int64_t problem
    data = operand.data
    for problem in range(problems):
        buffer = data[problem] if type(data) is tuple else data
        if buffer is None or not cnp.PyArray_IS_C_CONTIGUOUS(buffer):
            raise ValueError("an operand needs dense bytes")
        matrix.start = (<int64_t *>starts.data)[problem]
        check_reach(&matrix, cnp.PyArray_NBYTES(buffer), lines, k)
        to[problem] = Location(<const uint8_t *>buffer.data, matrix.start)
    return 0


cdef int read_row_ends(object given, int64_t problems, int64_t m, int64_t *ends) except -1:
    """Copy the ends, so that no other thread can change them once they are checked."""
    cdef cnp.ndarray values = read_integers(given, problems)
    cdef int64_t problem
    for problem in range(problems):
        ends[problem] = (<int64_t *>values.data)[problem]
        if not (ends[problem - 1] if problem else 0) <= ends[problem] <= m:
            raise ValueError(f"row_ends must rise from 0 to at most {m}, not {given}")
    return 0
