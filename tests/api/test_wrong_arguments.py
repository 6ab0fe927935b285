"""Whatever stands in for an argument, the NumPy API gives a result or an AclnnError."""

import inspect
from contextlib import suppress

import numpy as np
import pytest
from support.fuzz_seeds import JUNK
from support.quant_matmul import A5, E4M3, E8M0, F16, F32, FP4, INT4

import quantemu

pytestmark = [pytest.mark.filterwarnings("error"), pytest.mark.filterwarnings("ignore::quantemu.QuantemuWarning")]

X, CODES, FP8 = np.ones((2, 64), F16), np.ones((2, 64), np.int8), np.ones((2, 64), E4M3)
MX_SCALES, ROW_SCALES = np.ones((2, 1, 2), E8M0), np.ones(2, F32)
ARRAYS = (np.ones((2, 64), complex), np.ones((0, 64), F16), np.ones(2, object), np.ones((1,) * 9, F32), CODES)
ODD = (*JUNK, *ARRAYS, quantemu.to_nz(CODES), 0, -1, 2**63 - 1, [[1], [1, 2]], (2**62, 2**62), np.float32(2), int)

CALLS = [
    (quantemu.quant_matmul, (CODES, CODES.T, ROW_SCALES), {"out_dtype": "int8"}),
    (quantemu.quant_matmul, (FP8, FP8.T, ROW_SCALES), {"x1_scale": ROW_SCALES, "out_dtype": F16}),
    (quantemu.quant_matmul, (FP8, X.T.astype(FP4), np.ones((2, 2), F16)), {"y_scale": ROW_SCALES, "out_dtype": F16}),
    (
        quantemu.grouped_matmul_activation_quant,
        (FP8, np.ones((1, 64, 64), E4M3), MX_SCALES, np.ones((1, 1, 64, 2), E8M0), [2]),
        {},
    ),
    *((function, (X,), {}) for function in (quantemu.dynamic_quant, quantemu.dynamic_quant_asymmetric)),
    *((function, (X,), {}) for function in (quantemu.dynamic_mx_quant, quantemu.dynamic_block_quant)),
    *((function, (X, 2.0), {}) for function in (quantemu.ascend_quant, quantemu.quantize)),
    *((function, (CODES, 2.0), {}) for function in (quantemu.ascend_dequant, quantemu.dequantize)),
    (quantemu.dynamic_dequant, (CODES, ROW_SCALES), {}),
    (quantemu.block_dequant, (CODES, ROW_SCALES[:, None]), {}),
    (quantemu.mx_dequant, (FP8, MX_SCALES), {}),
    (quantemu.trans_quant_param, (ROW_SCALES,), {}),
    (quantemu.to_nz, (CODES,), {}),
    (quantemu.from_nz, (quantemu.to_nz(CODES),), {}),
    (quantemu.pack_int4, (CODES.astype(INT4),), {}),
    (quantemu.pack_fp4, (X,), {}),
    (quantemu.unpack_int4, (CODES,), {}),
    (quantemu.unpack_fp4, (CODES.view(np.uint8),), {}),
]


@pytest.mark.parametrize(("function", "args", "keywords"), CALLS, ids=[call[0].__name__ for call in CALLS])
def test_no_other_exception_escapes(function, args, keywords):
    signature = inspect.signature(function)
    legal = signature.bind(*args, **keywords).arguments
    escaped = []
    with quantemu.soc(A5):
        function(**legal)
        for name in signature.parameters:
            for value in ODD:
                try:
                    with suppress(quantemu.AclnnError):
                        function(**legal | {name: value})
                except Exception as error:
                    escaped.append(f"{name} = {value!r:.30}: {error!r}")
    assert escaped == []
