"""From the records of quantemu.jobs to those of kernels.h, checking every extent so that no kernel can overrun."""

cimport numpy as cnp
from libc.stdint cimport int64_t, uint8_t
from libc.string cimport memset

from quantemu._kernels.micro cimport (
    BFLOAT16, BY_TABLE, FLOAT16, FLOAT32, INTEGER, RAW, REQUANTIZED, SMALL_FLOAT,
    Array, MxRule, Source, Store
)

import math

import numpy as np

from quantemu import jobs
from quantemu._kernels.tables import byte_values, nearest_away_table
from quantemu.formats import BF16, E4M3, E5M2, ELEMENTS, FP16, FP32, INT8

cnp.import_array()

cdef dict FLOAT_ENCODINGS = {FP32: FLOAT32, FP16: FLOAT16, BF16: BFLOAT16}
cdef dict SOURCE_ENCODINGS = {np.dtype(ELEMENTS[dtype].array_type): code for dtype, code in FLOAT_ENCODINGS.items()}
SOURCE_ENCODINGS[np.dtype(np.int32)] = INTEGER
# The values that the code after the largest, and 0x7F, would have if they were finite.
cdef dict UNSATURATED = {E4M3: (480, 480), E5M2: (65536, 114688)}
cdef object CastFloat = jobs.CastFloat, Requantize = jobs.Requantize, StoreInt32 = jobs.StoreInt32


cdef int read_array(object given, int width, int rank, int64_t *shape, Array *array) except -1:
    """Describe an input that broadcasts to `shape`, or None."""
    memset(array, 0, sizeof(Array))
    if given is None:
        return 0
    cdef cnp.ndarray values = given
    cdef int axis, missing = rank - values.ndim
    if missing < 0 or cnp.PyArray_ITEMSIZE(values) != width or not cnp.PyArray_ISNOTSWAPPED(values):
        raise ValueError(f"a job wants rank {rank} and native {width}-byte elements, not {given.dtype} {given.shape}")
    for axis in range(values.ndim):
        if values.shape[axis] == 1:
            continue
        if values.shape[axis] != shape[missing + axis]:
            raise ValueError(f"a job's array {given.shape} does not broadcast to {[shape[i] for i in range(rank)]}")
        array.stride[missing + axis] = values.strides[axis]
    array.data = values.data
    return 0


cdef int read_grid(object given, int width, int64_t problems, int64_t rows, int64_t columns, Array *array) except -1:
    return read_array(given, width, 3, [problems, rows, columns], array)


cdef int read_output(object given, int bits, int64_t problems, int64_t rows, int64_t columns, Array *array) except -1:
    cdef cnp.ndarray out = given
    cdef int width = max(bits // 8, 1)
    cdef int64_t length = columns * bits // 8 // width
    if (out.ndim != 3 or out.shape[0] != problems or out.shape[1] != rows or out.shape[2] != length
            or columns * bits % 8 or not cnp.PyArray_ISWRITEABLE(out)
            or (length > 1 and cnp.PyArray_SIZE(out) and out.strides[2] != width)):
        raise ValueError(f"a job's output must be writable, dense rows of {(problems, rows, columns)} {bits}-bit "
                         f"elements, not {given.shape} with strides {given.strides}")
    read_grid(out, width, problems, rows, length, array)
    return 0


cdef char *dense_bytes(object given, int64_t size) except? NULL:
    cdef cnp.ndarray out = given
    if cnp.PyArray_NBYTES(out) != size or not (cnp.PyArray_IS_C_CONTIGUOUS(out) and cnp.PyArray_ISWRITEABLE(out)):
        raise ValueError(f"a job's output must be {size} writable, contiguous bytes, not {given.dtype} {given.shape}")
    return out.data


cdef int read_input(object given, object dtype, int64_t *shape, Input *x) except -1:
    """Describe a float or int32 array of rank 3, or one of one-byte codes of `dtype`, and report its shape."""
    cdef cnp.ndarray array = given
    if array.ndim != 3 or (given.dtype not in SOURCE_ENCODINGS if dtype is None else given.itemsize != 1):
        raise ValueError(f"a job's x must be native floats, int32 or codes of rank 3, not {given.dtype} {given.shape}")
    shape[0], shape[1], shape[2] = array.shape[0], array.shape[1], array.shape[2]
    x.problem_stride = array.strides[0]
    x.first = Source(array.data, array.strides[1], array.strides[2], cnp.PyArray_ITEMSIZE(array), INTEGER, NULL)
    if dtype is None:
        x.first.encoding = SOURCE_ENCODINGS[given.dtype]
    elif dtype is not INT8:
        x.first.encoding, x.first.values = BY_TABLE, <const float *>cnp.PyArray_DATA(byte_values(dtype))
    return 0


cdef int read_store(object given, Store *store) except -1:
    """Describe a CastFloat, Quantize or StoreInt32, or a Requantize without its arrays."""
    memset(store, 0, sizeof(Store))
    kind = type(given)
    if kind is StoreInt32:
        store.encoding, store.bits = RAW, 32
    elif kind is Requantize:
        store.encoding, store.bits = REQUANTIZED, 8
    elif kind is CastFloat:
        dtype, store.nan_to_zero, store.saturate, keep_nan = given
        store.encoding = FLOAT_ENCODINGS[dtype]
        store.bits = 32 if store.encoding == FLOAT32 else 16
        if keep_nan and dtype is FP32:
            store.encoding = RAW
    else:
        dtype, rounding, saturate = given
        element = ELEMENTS[dtype]
        store.rounding, store.bits, store.largest = rounding._value_, element.bits, element.largest
        if element.lowest is not None:
            store.encoding, store.lowest = INTEGER, element.lowest
            if store.bits == 32:
                store.largest = 2147483648.0  # whatever way the host rounds 2 ** 31 - 1
        elif element.fraction_bits is not None:
            store.encoding, store.fraction_bits = SMALL_FLOAT, element.fraction_bits
            store.min_exponent = element.min_exponent
            if not saturate:
                store.largest, store.nan = UNSATURATED[dtype]
        elif rounding is jobs.Rounding.NEAREST_AWAY:
            store.encoding = BY_TABLE
            store.table = <const uint8_t *>cnp.PyArray_DATA(nearest_away_table(dtype, saturate))
            store.nan = 0 if saturate else math.nan
        else:
            raise ValueError(f"{dtype.name} rounds ties away from zero only, not by {rounding.name}")
    return 0


cdef int read_mx_rule(object given, object dtype, MxRule *rule) except -1:
    (kind, rule.inverse_limit, rule.subnormal_carry, rule.lowest_amax, rule.carry, rule.truncate_amax,
     rule.flush_below) = given
    rule.rule = kind._value_
    rule.emax = math.frexp(ELEMENTS[dtype].largest)[1] - 1
    return 0
