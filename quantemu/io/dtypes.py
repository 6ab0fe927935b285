"""Element types by the names that files give them."""

from quantemu.errors import AclnnError
from quantemu.formats import ELEMENTS, DType
from quantemu.io.errors import unknown
from quantemu.tensor import as_dtype


def find_dtype(name: object) -> DType:
    """Return a dtype by its NumPy, torch, ACL or short name, or by its ACL number."""
    try:
        if isinstance(name, str):
            return as_dtype(name.strip().removeprefix("torch."), "dtype")
        if not isinstance(name, bool):
            return as_dtype(name, "dtype")
    except AclnnError:
        pass
    raise unknown("dtype", name, (element.name for element in ELEMENTS.values()))


def dtype_name(dtype: DType) -> str:
    return ELEMENTS[dtype].name


def is_integer(dtype: DType) -> bool:
    return "int" in ELEMENTS[dtype].name


def code_type(dtype: DType) -> str:
    """Return the unsigned NumPy type that holds one element's bit pattern."""
    return f"u{max(ELEMENTS[dtype].bits // 8, 1)}"
