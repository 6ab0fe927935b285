"""Calling any operator through both phases."""

import numpy as np

from quantemu import aclnn
from quantemu.formats import ELEMENTS

OK, NULLPTR, INVALID, RUNTIME = 0, 161001, 161002, 361001
UNWRITTEN = 0xA5


def blank(dtype, shape, strides=None, format=2, storage=None):
    """Return a descriptor without data, for phase 1."""
    return aclnn.aclCreateTensor(shape, dtype, strides, 0, format, storage, None)


def unwritten(dtype, shape):
    """Return an output array whose every byte is UNWRITTEN."""
    array = np.empty(shape, ELEMENTS[dtype].array_type)
    array.reshape(-1).view(np.uint8)[...] = UNWRITTEN
    return array


def is_unwritten(array):
    return bool((np.frombuffer(array.tobytes(), np.uint8) == UNWRITTEN).all())


def plan(operator, *args):
    """Run phase 1. Return its status and message."""
    aclnn.aclGetRecentErrMsg()
    return getattr(aclnn, f"{operator}GetWorkspaceSize")(*args)[2], aclnn.aclGetRecentErrMsg()


def attempt(operator, *args):
    """Run both phases, the first of which must succeed. Return the second's status and message."""
    size, executor, status = getattr(aclnn, f"{operator}GetWorkspaceSize")(*args)
    message = aclnn.aclGetRecentErrMsg()
    assert status == OK, message
    return getattr(aclnn, operator)(bytearray(size) if size else None, size, executor, None), aclnn.aclGetRecentErrMsg()


def run(operator, *args):
    assert attempt(operator, *args) == (OK, None)


def assert_refused(outcome, status, *words):
    assert outcome[0] == status, outcome[1]
    assert all(word in outcome[1] for word in words), outcome[1]
