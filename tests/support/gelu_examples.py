"""Known values of the vector unit's GELU."""

import numpy as np

# Bits of c, then of c3, t, u, e and q, and the bfloat16 bits of v. The last row needs t to be rounded only once.
GELU_STEPS = [
    (0x3F800000, 0x3F800000, 0x41BAE930, 0xBFD56451, 0x3E4151F9, 0x3F57585C, 0x3F57),
    (0xBF800000, 0xBF800000, 0xC1BAE930, 0x3FD56451, 0x40A9804D, 0xBE229E91, 0xBE23),
    (0xC1200000, 0xC47A0000, 0xC498F470, 0x42AEA001, 0x7E79EB7C, 0x8223E47D, 0x8224),
    (0xC1300000, 0xC4A66000, 0xC4C52014, 0x42E10DAE, 0x7F800000, 0x80000000, 0x8000),
    (0x3F37F750, 0x3EBE0113, 0x4183898D, 0xBF962C52, 0x3E9E6554, 0x3F0C8001, 0x3F0D),
]
GELU_CHECKSUM = 4183905941367


def gelu_checksum(gelu_bits):
    """Add up the bfloat16 bits that a function gives for all 2 ** 27 float32 values with 1/16 <= |c| < 16."""
    chunk = np.arange(2**15, dtype=np.uint32)
    starts = [sign | start for sign in (0, 0x80000000) for start in range(0x3D800000, 0x41800000, len(chunk))]
    return sum(int(gelu_bits((chunk + start).view(np.float32)).sum(dtype=np.uint64)) for start in starts)
