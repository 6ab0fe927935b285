from typing import Any

from numpy.typing import NDArray

def copy_elements(x: NDArray[Any], out: NDArray[Any], x_packed: bool = False, out_packed: bool = False) -> None: ...
