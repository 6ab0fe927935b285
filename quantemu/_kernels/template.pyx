"""Jobs with their data taken out, so that a repeated call only binds new buffers and runs no operator's Python."""

cimport numpy as cnp
from cpython.object cimport PyTypeObject
from cpython.ref cimport Py_INCREF
from cpython.tuple cimport PyTuple_SET_ITEM

from quantemu._kernels.runtime import ieee_mode

cnp.import_array()

cdef extern from "numpy/arrayobject.h":
    object PyArray_NewFromDescr(PyTypeObject *, cnp.dtype, int, cnp.npy_intp *, cnp.npy_intp *, void *, int, object)

cdef extern from "Python.h":
    object PyType_GenericAlloc(PyTypeObject *, Py_ssize_t)

cdef enum:
    MOST_AXES = 8


class Unbindable(Exception):
    """A job holds an array that is neither a constant nor a view of one buffer, or a buffer is too short for a view."""


cdef (cnp.npy_intp, cnp.npy_intp) reach(cnp.ndarray array) noexcept:
    """Return the first byte that an array takes and one past its last, counted from its data pointer."""
    cdef cnp.npy_intp first = 0, end = cnp.PyArray_ITEMSIZE(array), span
    cdef int axis
    for axis in range(array.ndim):
        if not array.shape[axis]:
            return 0, 0
        span = (array.shape[axis] - 1) * array.strides[axis]
        first, end = first + min(span, 0), end + max(span, 0)
    return first, end


cdef class Hole:
    cdef object fill(self, list buffers):
        raise NotImplementedError


cdef class View(Hole):
    """Where an array lies in one of the buffers."""

    cdef Py_ssize_t buffer
    cdef cnp.dtype dtype
    cdef int ndim
    cdef cnp.npy_intp offset, first, end
    cdef cnp.npy_intp shape[MOST_AXES]
    cdef cnp.npy_intp strides[MOST_AXES]

    def __init__(self, cnp.ndarray array, list buffers):
        cdef cnp.ndarray other
        cdef cnp.npy_intp offset, first, end, low, high
        cdef int axis, owners = 0
        first, end = reach(array)
        for index, other in enumerate(buffers):
            offset = array.data - other.data
            low, high = reach(other)
            if low <= offset + first < offset + end <= high:
                self.buffer, self.offset, self.first, self.end = index, offset, offset + first, offset + end
                owners += 1
        if owners != 1 or array.ndim > MOST_AXES:
            raise Unbindable
        self.dtype, self.ndim = array.dtype, array.ndim
        for axis in range(array.ndim):
            self.shape[axis], self.strides[axis] = array.shape[axis], array.strides[axis]

    cdef object fill(self, list buffers):
        cdef cnp.ndarray buffer = buffers[self.buffer]
        if reach(buffer)[0] > self.first or reach(buffer)[1] < self.end:
            raise Unbindable
        Py_INCREF(self.dtype)  # NumPy steals it
        cdef int flags = cnp.PyArray_FLAGS(buffer) & cnp.NPY_ARRAY_WRITEABLE
        view = PyArray_NewFromDescr(<PyTypeObject *>cnp.ndarray, self.dtype, self.ndim, self.shape, self.strides,
                                    buffer.data + self.offset, flags, None)
        cnp.set_array_base(view, buffer)
        return view


cdef class Record(Hole):
    """A tuple or a named one, some of whose items are holes."""

    cdef type kind
    cdef tuple items

    cdef object fill(self, list buffers):
        record = PyType_GenericAlloc(<PyTypeObject *>self.kind, len(self.items))
        cdef Py_ssize_t index
        for index, item in enumerate(self.items):
            if isinstance(item, Hole):
                item = (<Hole>item).fill(buffers)
            Py_INCREF(item)
            PyTuple_SET_ITEM(record, index, item)
        return record


cdef bint is_constant(object array):
    if not array.ndim:
        return not array.flags.writeable
    while isinstance(array.base, cnp.ndarray):
        array = array.base
    return array.flags.owndata and not array.flags.writeable


cdef object hollow(object value, list buffers):
    """Return `value` with a hole for each view of a buffer."""
    cdef Record record
    if isinstance(value, cnp.ndarray):
        if any([overlaps(value, buffer) for buffer in buffers]) or not is_constant(value):
            return View(value, buffers)
    elif isinstance(value, tuple):
        record = Record()
        record.kind, record.items = type(value), tuple([hollow(item, buffers) for item in value])
        if any([isinstance(item, Hole) for item in record.items]):
            return record
    return value


cdef bint overlaps(cnp.ndarray one, cnp.ndarray other) noexcept:
    return (one.data + reach(one)[0] < other.data + reach(other)[1]
            and other.data + reach(other)[0] < one.data + reach(one)[1])


cdef list with_outputs(dict inputs, list outputs):
    for output in outputs:
        if not cnp.PyArray_IS_C_CONTIGUOUS(<cnp.ndarray?>output):  # nothing else says that their strides stay the same
            raise Unbindable
    return [tensor.data for tensor in inputs.values()] + outputs


cdef class Template:
    """Jobs whose arrays are all constants, or views of the inputs, the outputs or what was derived from those.

    Each of `inputs` has its array as `data`.
    `derived` lists (function, view, the array or None that it returned). A template keeps none of these arrays.
    """

    cdef Hole jobs
    cdef list derivations
    cdef Py_ssize_t count

    def __init__(self, jobs, dict inputs, list outputs, list derived):
        buffers = with_outputs(inputs, outputs)
        self.count, self.derivations = len(buffers), []
        for function, source, result in derived:
            self.derivations.append((function, View(source, buffers), result is None))
            if result is not None:
                buffers.append(result)
        self.jobs = hollow(tuple(jobs), buffers)

    def bind(self, dict inputs, list outputs):
        """Return the jobs on other arrays of the same layouts."""
        cdef View source
        buffers = with_outputs(inputs, outputs)
        if len(buffers) != self.count:
            raise Unbindable
        for function, source, gave_none in self.derivations:
            with ieee_mode():
                result = function(source.fill(buffers))
            if (result is None) != gave_none:
                raise Unbindable
            if result is not None:
                buffers.append(result)
        return self.jobs.fill(buffers)
