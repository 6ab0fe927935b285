import numpy as np
import pytest
from support.quant_matmul import INT4

from quantemu import AclnnError, pack_int4, unpack_int4
from quantemu.formats import DType
from quantemu.tensor import OutputBuffer, Tensor, as_tensor, describe

VALUES = np.arange(-6, 6).reshape(3, 4).astype(INT4)


def write_values(tensor):
    output = OutputBuffer(tensor, "y")
    output.array[...] = pack_int4(VALUES, np.uint8)
    output.flush()


@pytest.mark.parametrize(("strides", "offset"), [((4, 1), 0), ((6, 1), 2), ((5, 1), 0), ((4, 1), 1), ((-1, 4), 5)])
def test_packed_nibbles_leave_their_neighbours(strides, offset):
    data = np.full(10, 0x77, np.uint8)
    tensor = Tensor(describe(DType.ACL_INT4, (3, 4), strides, offset), data)
    write_values(tensor)
    wanted = np.full(20, 7)
    wanted[offset + np.tensordot(strides, np.indices((3, 4)), 1)] = VALUES.astype(int)
    np.testing.assert_array_equal(unpack_int4(data).astype(int), wanted)
    np.testing.assert_array_equal(tensor.array("y"), VALUES)


def test_an_unpacked_array_gets_one_value_to_an_element():
    values = np.zeros_like(VALUES, order="F")
    write_values(as_tensor(values, "y"))
    np.testing.assert_array_equal(values, VALUES)


@pytest.mark.parametrize("other", [lambda array: array, np.transpose, lambda array: array[2:]])
def test_an_array_that_owns_its_memory_still_overlaps_itself_and_its_views(other):
    array = np.zeros((3, 4), np.float32)
    for first, second in ((array, other(array)), (other(array), array)):
        with pytest.raises(AclnnError, match="y must not overlap x"):
            OutputBuffer(as_tensor(first, "y"), "y", [("x", as_tensor(second, "x"))])


def test_rows_with_gaps_are_written_in_place_unless_contiguity_is_asked_for():
    rows = np.zeros((3, 8), np.float32)[:, :4]
    assert np.shares_memory(OutputBuffer(as_tensor(rows, "y"), "y").array, rows)
    assert OutputBuffer(as_tensor(rows, "y"), "y", contiguous=True).array.flags.c_contiguous


def test_a_temporary_reaches_the_tensor_only_when_flushed():
    columns = np.zeros((3, 4), order="F")
    output = OutputBuffer(as_tensor(columns, "y"), "y")
    output.array[...] = 1
    assert not columns.any()
    output.flush()
    assert columns.all()
