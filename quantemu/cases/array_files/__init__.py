"""The file forms that carry their own shape. Each module has `read` and `encode`."""

from quantemu.cases.array_files import npy, pt, safetensors
from quantemu.cases.array_files.stored import Stored

READERS = {".npy": npy.read, ".safetensors": safetensors.read, ".pt": pt.read, ".pth": pt.read}
ENCODERS = {".npy": npy.encode, ".safetensors": safetensors.encode, ".pt": pt.encode, ".pth": pt.encode}

__all__ = ["ENCODERS", "READERS", "Stored"]
