"""The built C library, called through ctypes with the types that its headers declare."""

import ctypes
import re
from ctypes import byref, c_int64, c_uint64, c_void_p

import numpy as np

TO_DEVICE, TO_HOST = 1, 2
SCALARS = {
    "bool": ctypes.c_bool,
    "float": ctypes.c_float,
    "double": ctypes.c_double,
    "int64_t": c_int64,
    "aclFloat16": ctypes.c_uint16,
    "aclrtStream": c_void_p,
    "aclrtContext": c_void_p,
    **dict.fromkeys(("uint64_t", "size_t"), c_uint64),
    **dict.fromkeys(("char*", "const char*"), ctypes.c_char_p),
}


def ctype(name):
    return SCALARS.get(name, c_void_p if name.endswith("*") else ctypes.c_int32)


def ints(values):
    return (c_int64 * len(values))(*values), len(values)


class Library:
    def __init__(self, home):
        library = ctypes.CDLL(str(home / "lib64/libopapi.so"))
        text = "".join(path.read_text("utf-8") for path in (home / "include").rglob("*.h"))
        for result, name, parameters in re.findall(r"^([\w *]+) (acl\w+)\(([^.\n]*)\);$", text, re.M):
            function = vars(self)[name] = getattr(library, name)
            function.restype = ctype(result)
            function.argtypes = [ctype(p.rpartition(" ")[0]) for p in parameters.split(", ") if p != "void"]

    def outcome(self, status):
        message = self.aclGetRecentErrMsg()
        return status, message and message.decode()

    def malloc(self, size):
        address = c_void_p()
        assert self.aclrtMalloc(byref(address), size, 0) == 0
        return address.value

    def upload(self, array):
        address = self.malloc(array.nbytes)
        assert self.aclrtMemcpy(address, array.nbytes, array.tobytes(), array.nbytes, TO_DEVICE) == 0
        return address

    def download(self, address, count, dtype=np.uint8):
        host = np.empty(count, dtype)
        assert self.aclrtMemcpy(host.ctypes.data, host.nbytes, address, host.nbytes, TO_HOST) == 0
        return host

    def tensor(self, address, dtype, shape, strides=None, offset=0, format=2, storage=None):
        stride = strides and ints(strides)[0]
        return self.aclCreateTensor(*ints(shape), dtype, stride, offset, format, *ints(storage or shape), address)

    def plan(self, operator, *arguments):
        """Return phase 1's outcome, and the arguments of phase 2."""
        size, executor = c_uint64(), c_void_p()
        status = vars(self)[f"{operator}GetWorkspaceSize"](*arguments, byref(size), byref(executor))
        return self.outcome(status), (self.malloc(size.value) if size.value else None, size.value, executor, None)

    def call(self, operator, *arguments):
        """Return the status and the message of the phase that fails, if one does."""
        outcome, second = self.plan(operator, *arguments)
        return outcome if outcome[0] else self.outcome(vars(self)[operator](*second))
