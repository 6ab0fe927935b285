"""Speed and memory beside peer libraries. Run `tools/benchmark`."""

import os

# These hold OpenBLAS to an older kernel, which would flatter us. It reads them once, when NumPy is imported.
for variable in ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE"):
    os.environ.pop(variable, None)
