"""A descriptor takes any buffer, but says when one looks like values that were never converted."""

import warnings

import numpy as np
import pytest

from quantemu import QuantemuWarning, aclnn, soc


def describe(dtype, data, shape=(2, 8)):
    return aclnn.aclCreateTensor(shape, dtype, None, 0, aclnn.ACL_FORMAT_ND, None, data)


@pytest.mark.parametrize(
    ("dtype", "held"),
    [(aclnn.ACL_FLOAT, "float64"), (aclnn.ACL_BF16, "float32"), (aclnn.ACL_INT8, "int64"), (aclnn.ACL_INT4, "int8")],
)
def test_wider_values_warn(dtype, held):
    with pytest.warns(QuantemuWarning, match=f"tensorData is read as raw bytes.*{dtype.name}.*{held}"):
        describe(dtype, np.ones((2, 8), held))


def test_a_new_address_warns_too():
    scale = describe(aclnn.ACL_FLOAT, None, (8,))
    with soc("A2"):
        _, executor, _ = aclnn.aclnnTransQuantParamV2GetWorkspaceSize(scale, None, np.zeros(8, np.uint64))
    with pytest.warns(QuantemuWarning, match="addr is read as raw bytes"):
        assert aclnn.aclSetTensorAddr(executor, 0, scale, np.ones(8)) == 0


@pytest.mark.parametrize(
    ("dtype", "data"),
    [
        (aclnn.ACL_BF16, np.ones((2, 8), np.uint16)),
        (aclnn.ACL_INT4, np.ones((2, 1), np.int32)),
        (aclnn.ACL_INT8, np.ones(2, np.int64)),
    ],
)
def test_device_bytes_in_any_container_do_not(dtype, data):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert describe(dtype, data).data.tobytes() == data.tobytes()
