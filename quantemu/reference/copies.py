"""Moving elements between layouts."""

from typing import Any

import numpy as np
from numpy.typing import NDArray


def _as_matrices(array: NDArray[Any], packed: bool) -> NDArray[Any]:
    codes = array.view(f"u{array.itemsize}")
    if packed:
        codes = np.stack([codes & 15, codes >> 4], axis=-1).reshape(*codes.shape[:-1], 2 * codes.shape[-1])
    return np.concatenate(list(codes.swapaxes(0, 1)), axis=2) if codes.ndim == 4 else codes.copy()


def copy_elements(x: NDArray[Any], out: NDArray[Any], x_packed: bool = False, out_packed: bool = False) -> None:
    """Copy the bits of the rows and columns that both arrays have, and leave the rest of `out` alone.

    Each is (P, rows, columns), or (P, strips, rows, width) with the columns cut into strips as in FRACTAL_NZ. Elements
    are equally wide. A packed side has two 4-bit codes to a byte, low nibble first, and the other has them in the low
    nibbles. x may have any strides; `out` has a dense last axis.
    """
    source, target = _as_matrices(x, x_packed), _as_matrices(out, out_packed)
    _, rows, columns = np.minimum(source.shape, target.shape)
    target[:, :rows, :columns] = source[:, :rows, :columns]
    if out_packed:
        target = target[..., 0::2] & 15 | target[..., 1::2] << 4
    if out.ndim == 4:
        target = np.stack(np.split(target, out.shape[1], axis=2), axis=1)
    out.view(target.dtype)[...] = target
