"""The operators that lay out and pack weights."""

from math import prod

import numpy as np
import pytest
from support.arrays import LAYOUTS
from support.grouped_calls import device_bytes
from support.operator_calls import (
    INVALID,
    NULLPTR,
    OK,
    RUNTIME,
    UNWRITTEN,
    assert_refused,
    attempt,
    blank,
    is_unwritten,
    plan,
    run,
)

import quantemu
from quantemu import aclnn
from quantemu.formats import BF16, E2M1, E4M3, E5M2, E8M0, ELEMENTS, FP16, FP32, HIF8, INT4, INT8, INT32, UINT8

A2, A5 = "Ascend910B", "Ascend950"
ND, NZ, C0_16, C0_32 = 2, 29, 50, 51
TRANS, PACK, CAST = "aclnnTransMatmulWeight", "aclnnConvertWeightToINT4Pack", "aclnnNpuFormatCast"


@pytest.fixture(autouse=True)
def on_a2():
    with quantemu.soc(A2):
        yield


def patterns(dtype, shape):
    bits = ELEMENTS[dtype].bits
    return np.random.default_rng(0).integers(1, 2**bits, shape, f"u{max(bits // 8, 1)}")


def fractals(matrices, c0):
    *batch, rows, columns = matrices.shape
    storage = np.zeros((*batch, -(-columns // c0), -(-rows // 16), 16, c0), matrices.dtype)
    r, c = np.ogrid[:rows, :columns]
    storage[..., c // c0, r // 16, r % 16, c % c0] = matrices
    return storage


def output(dtype, shape, format=ND, storage=None):
    data = np.full(prod(storage or shape) * ELEMENTS[dtype].bits // 8, UNWRITTEN, np.uint8)
    return aclnn.aclCreateTensor(shape, dtype, None, 0, format, storage, data)


@pytest.mark.parametrize(
    ("shape", "dtype", "size"),
    [((20, 40), INT8, 32 * 64), ((20, 40), FP16, 32 * 48), ((3, 16, 16), BF16, 768), ((2, 1, 1, 1, 1, 1), FP32, 1024)],
)
def test_weight_size_counts_elements(shape, dtype, size):
    assert aclnn.aclnnCalculateMatmulWeightSizeV2(aclnn.aclCreateIntArray(shape), dtype) == (size, OK)


@pytest.mark.parametrize("shape", [None, (4,), (1,) * 7, (4, 0), (-4, 4), (2**40, 2**40), "44"])
def test_weight_size_of_a_bad_shape(shape):
    assert aclnn.aclnnCalculateMatmulWeightSizeV2(shape, INT8) == (0, NULLPTR if shape is None else INVALID)
    assert "tensorShape" in aclnn.aclGetRecentErrMsg()


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize(
    ("dtype", "shape"), [(INT8, (20, 40)), (INT8, (2, 3, 17, 33)), (FP16, (2, 5, 18)), (BF16, (16, 16))]
)
def test_a_weight_is_converted_in_place(dtype, shape, transposed):
    weight, offset = patterns(dtype, shape), 3
    size, _ = aclnn.aclnnCalculateMatmulWeightSizeV2(shape, dtype)
    buffer = np.full(offset + size + 1, 7, weight.dtype)
    stored = weight.swapaxes(-1, -2).copy().swapaxes(-1, -2) if transposed else weight
    buffer[offset : offset + weight.size] = stored.ravel("K")
    tensor = aclnn.aclCreateTensor(
        shape, dtype, [s // weight.itemsize for s in stored.strides], offset, tensorData=buffer
    )
    wanted, before = fractals(weight, 32 // weight.itemsize), buffer.copy()

    _, executor, _ = aclnn.aclnnTransMatmulWeightGetWorkspaceSize(tensor)
    assert (tensor.format, tensor.shape, tensor.storage_shape) == (NZ, shape, wanted.shape)
    assert tensor.strides == tuple(stride // weight.itemsize for stride in weight.strides)
    np.testing.assert_array_equal(buffer, before)
    assert aclnn.aclnnTransMatmulWeight(None, 0, executor, None) == OK
    assert buffer.tolist() == [7] * offset + wanted.ravel().tolist() + [7]


def test_a_converted_weight_gives_the_same_product():
    x1, x2 = patterns(INT8, (3, 20)).view(np.int8), patterns(INT8, (20, 40)).view(np.int8)
    buffer = np.resize(x2, 2048)
    weight, out = aclnn.aclCreateTensor(x2.shape, INT8, tensorData=buffer), np.zeros((3, 40), np.int32)
    run(TRANS, weight)
    assert buffer[1569] == x2[17, 33]
    run("aclnnQuantMatmulV3", x1, weight, np.ones(1, np.float32), None, None, False, False, out)
    np.testing.assert_array_equal(out, x1.astype(np.int32) @ x2)


def test_an_empty_weight_and_one_without_room_are_left_as_they_were():
    empty, cramped = blank(INT8, (0, 4)), output(INT8, (20, 40))
    run(TRANS, empty)
    assert_refused(plan(TRANS, cramped), INVALID, "2048 bytes", "got 800", "aclnnCalculateMatmulWeightSizeV2")
    assert (empty.format, cramped.format) == (ND, ND)
    assert_refused(attempt(TRANS, aclnn.aclCreateTensor((16, 32), INT8, tensorData=bytes(512))), INVALID, "read-only")


@pytest.mark.parametrize(
    ("soc", "weight", "status", "words"),
    [
        (A2, None, NULLPTR, "mmWeightRef"),
        (A2, np.zeros((16, 32), np.int8), INVALID, "to_nz"),
        (A2, blank(INT8, (16, 32), format=NZ), INVALID, "format"),
        (A2, blank(FP32, (16, 32)), INVALID, "dtype"),
        (A2, blank(INT8, (32,)), INVALID, "rank 2 to 6"),
        (A2, blank(FP16, (1, 1, 16, 32)), INVALID, "rank 2 to 3"),
        (A5, blank(BF16, (1, 16, 32)), INVALID, "rank 2,"),
    ],
)
def test_illegal_conversions_in_place(soc, weight, status, words):
    with quantemu.soc(soc):
        assert_refused(plan(TRANS, weight), status, words)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_packing_keeps_the_low_four_bits_first_value_lowest(layout):
    weight = np.array([[1, -2, 3, -4, 5, -6, 7, -8], [0x11, 14, 0x7FFFFFF3, 12, 5, 10, -9, 8]], np.int32)
    words, values = np.zeros((2, 1), np.int32), np.zeros((2, 8), "int4")
    run(PACK, LAYOUTS[layout](weight), words)
    run(PACK, LAYOUTS[layout](weight), values)
    assert words.view(np.uint32).tolist() == [[0x87A5C3E1]] * 2
    assert values.astype(int).tolist() == [weight[0].tolist()] * 2


def test_packing_floats_matches_their_top_bits_and_does_not_round():
    codes = {value: code for code, value in enumerate([0, 0.5, 1, 1.5, 2, 3, 4, 6])}
    codes |= {7: 7, 0.75: 0, -0.25: 0, 8: 0, -6.5: 15, 2.9: 4, np.nan: 0, -np.inf: 0, -1e-45: 8, -0.5: 9}
    packed = output(E2M1, (1, len(codes)))
    with quantemu.soc(A5):
        run(PACK, np.array([list(codes)], np.float32), packed)
    np.testing.assert_array_equal(packed.data, device_bytes(np.array(list(codes.values()), np.uint8), E2M1))


@pytest.mark.parametrize("shape", [(20, 72), (2, 3, 8)])
@pytest.mark.parametrize(
    ("soc", "dtype", "c0"),
    [(A2, INT4, 64), (A2, INT32, 64), (A5, INT4, 16), (A5, INT4, 32), (A5, INT32, 16), (A5, E2M1, 32), (A5, FP32, 16)],
)
def test_packing_to_nz(soc, dtype, c0, shape):
    codes, carried = patterns(INT4, shape), ELEMENTS[dtype].bits // 4
    weight = codes.astype(np.int32) if dtype in (INT4, INT32) else codes.view("float4_e2m1fn").astype(np.float32)
    wanted = fractals(codes, c0)
    packed = output(dtype, (*shape[:-1], shape[-1] // carried), NZ, (*wanted.shape[:-1], c0 // carried))
    with quantemu.soc(soc):
        run(PACK, weight, packed)
    np.testing.assert_array_equal(packed.data, device_bytes(wanted, INT4))


@pytest.mark.parametrize(
    ("soc", "weight", "packed", "status", "words"),
    [
        (A2, None, blank(INT4, (4, 8)), NULLPTR, "weight is"),
        (A2, blank(INT32, (4, 8)), None, NULLPTR, "weightInt4Pack"),
        (A2, blank(FP32, (4, 8)), blank(FP32, (4, 1)), INVALID, "on Ascend910B"),
        (A5, blank(FP32, (4, 8)), blank(INT4, (4, 8)), INVALID, "dtype of weightInt4Pack"),
        (A2, blank(INT32, (8,)), blank(INT4, (8,)), INVALID, "rank 2 to 3"),
        (A2, blank(INT32, (0, 8)), blank(INT4, (0, 8)), INVALID, "empty"),
        (A2, blank(INT32, (4, 8), (1, 4)), blank(INT4, (4, 8)), INVALID, "weight must be contiguous"),
        (A2, blank(INT32, (4, 8)), blank(INT4, (4, 8), (16, 1)), INVALID, "weightInt4Pack must be contiguous"),
        (A2, blank(INT32, (4, 8), format=NZ), blank(INT4, (4, 8)), INVALID, "format of weight "),
        (A2, blank(INT32, (4, 8)), blank(INT4, (4, 8), format=C0_16), INVALID, "format of weightInt4Pack"),
        (A2, blank(INT32, (4, 7)), blank(INT4, (4, 7)), INVALID, "multiple of 2"),
        (A2, blank(INT32, (4, 12)), blank(INT32, (4, 1)), INVALID, "multiple of 8"),
        (A2, blank(INT32, (4, 8)), blank(INT32, (4, 8)), INVALID, "shape (4, 1)"),
        (A2, blank(INT32, (4, 8)), blank(INT4, (4, 8), None, NZ, (1, 1, 16, 32)), INVALID, "must be 64"),
        (A5, blank(INT32, (4, 8)), blank(INT32, (4, 1), None, NZ, (1, 1, 16, 8)), INVALID, "must be 2"),
        (A2, blank(INT32, (4, 8)), blank(INT4, (4, 8), None, NZ, (1, 16, 64)), INVALID, "(1, 1, 16, 64)"),
    ],
)
def test_illegal_packings(soc, weight, packed, status, words):
    with quantemu.soc(soc):
        assert_refused(plan(PACK, weight, packed), status, words)


@pytest.mark.parametrize("shape", [(20, 70), (2, 3, 4)])
@pytest.mark.parametrize(
    ("soc", "dtype", "additional", "c0", "label"),
    [
        (A2, INT8, -1, 32, NZ),
        (A2, BF16, -1, 16, NZ),
        (A2, INT32, INT32, 8, NZ),
        (A2, INT32, FP16, 16, NZ),
        (A2, FP32, UINT8, 32, NZ),
        *[(A5, dtype, dtype, 32, NZ) for dtype in (INT8, UINT8, E4M3, HIF8)],
        (A5, FP16, -1, 16, NZ),
        (A5, E2M1, -1, 64, NZ),
        (A5, E2M1, E4M3, 32, C0_32),
        (A5, FP32, E4M3, 32, C0_32),
        (A5, INT32, INT8, 32, C0_32),
        (A5, INT32, BF16, 16, C0_16),
        (A5, FP32, FP16, 16, C0_16),
    ],
)
def test_a_cast_to_nz_and_back(soc, dtype, additional, c0, label, shape):
    values = patterns(dtype, shape)
    source, wanted = aclnn.aclCreateTensor(shape, dtype, tensorData=device_bytes(values, dtype)), fractals(values, c0)
    nz, back = output(dtype, shape, label, wanted.shape), output(dtype, shape)
    with quantemu.soc(soc):
        sized = aclnn.aclnnNpuFormatCastCalculateSizeAndFormat(source, NZ, additional)
        assert sized == (wanted.shape, wanted.ndim, label, OK)
        assert aclnn.aclnnNpuFormatCastCalculateSizeAndFormat(nz, ND, -1) == (shape, len(shape), ND, OK)
        run(CAST, source, nz)
        run(CAST, nz, back)
    np.testing.assert_array_equal(nz.data, device_bytes(wanted, dtype))
    np.testing.assert_array_equal(back.data, source.data)


@pytest.mark.parametrize("shape", [(3, 20, 2), (2, 3, 16, 2)])
def test_a_cast_of_mx_scales(shape):
    scales, (*batch, k, n, _) = patterns(E8M0, shape), shape
    wanted = np.zeros((*batch, -(-n // 16), k, 16, 2), np.uint8)
    for *outer, row, column in np.ndindex(shape[:-1]):
        wanted[(*outer, column // 16, row, column % 16)] = scales[(*outer, row, column)]
    source, nz, back = scales.view("float8_e8m0fnu"), output(E8M0, shape, NZ, wanted.shape), output(E8M0, shape)
    with quantemu.soc(A5):
        assert aclnn.aclnnNpuFormatCastCalculateSizeAndFormat(source, NZ, E8M0) == (wanted.shape, wanted.ndim, NZ, OK)
        run(CAST, source, nz)
        run(CAST, nz, back)
    assert (nz.data.tobytes(), back.data.tobytes()) == (wanted.tobytes(), scales.tobytes())


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("transposed", [False, True])
def test_a_cast_between_bare_arrays_and_prepared_weights(layout, transposed):
    weight = patterns(INT8, (20, 40)).view(np.int8)
    prepared, back = quantemu.to_nz(np.zeros_like(weight), transposed=transposed), np.zeros((40, 20), np.int8).T
    run(CAST, LAYOUTS[layout](weight), prepared)
    np.testing.assert_array_equal(prepared.data, quantemu.to_nz(weight, transposed=transposed).data)
    prepared.data[prepared.data == 0] = 0x55  # the padding
    run(CAST, prepared, back)
    np.testing.assert_array_equal(back, weight)


def test_a_cast_onto_its_own_bytes_is_refused():
    nz = output(INT8, (16, 32), NZ, (1, 1, 16, 32))
    assert_refused(attempt(CAST, aclnn.aclCreateTensor((16, 32), INT8, tensorData=nz.data), nz), INVALID, "overlap")
    assert is_unwritten(nz.data)


@pytest.mark.parametrize(
    ("soc", "source", "format", "additional", "status", "words"),
    [
        (A2, None, NZ, -1, INVALID, "srcTensor"),
        (A2, blank(INT8, (4, 4)), ND, -1, RUNTIME, "formats"),
        (A2, blank(INT8, (4, 4)), 999, -1, RUNTIME, "999"),
        (A2, blank(INT8, (4, 4), format=NZ), NZ, -1, RUNTIME, "formats"),
        (A2, blank(FP16, (1, 4, 4, 4), format=0), 3, -1, RUNTIME, "NCHW"),
        (A2, blank(INT8, (0, 4)), NZ, -1, RUNTIME, "empty"),
        (A2, blank(INT8, (4,)), NZ, -1, INVALID, "rank 2 to 6"),
        (A2, blank(E4M3, (4, 4)), NZ, -1, INVALID, "dtype of srcTensor"),
        (A2, blank(INT8, (4, 4)), NZ, INT4, INVALID, "additionalDtype"),
        (A5, blank(E5M2, (4, 4)), NZ, -1, INVALID, "dtype of srcTensor"),
        (A5, blank(INT8, (4, 4)), NZ, FP16, INVALID, "additionalDtype"),
        (A5, blank(INT32, (4, 4)), NZ, -1, INVALID, "additionalDtype"),
        (A5, blank(FP16, (1, 4)), NZ, -1, INVALID, "more than one row"),
        (A5, blank(FP32, (1, 1, 4, 4)), NZ, E4M3, INVALID, "rank 2 to 3"),
        (A5, blank(E8M0, (4, 4, 3)), NZ, -1, INVALID, "(K, n, 2)"),
    ],
)
def test_illegal_size_calls(soc, source, format, additional, status, words):
    with quantemu.soc(soc):
        *_, got = aclnn.aclnnNpuFormatCastCalculateSizeAndFormat(source, format, additional)
    assert_refused((got, aclnn.aclGetRecentErrMsg()), status, words)


def nz_blank(dtype=INT8, shape=(4, 4), storage=(1, 1, 16, 32), format=NZ):
    return blank(dtype, shape, None, format, storage)


@pytest.mark.parametrize(
    ("source", "destination", "status", "words"),
    [
        (None, nz_blank(), 561103, "srcTensor"),
        (blank(INT8, (4, 4)), None, 561103, "dstTensor"),
        (blank(INT8, (4, 4)), blank(INT8, (4, 4)), INVALID, "formats"),
        (nz_blank(), nz_blank(), INVALID, "formats"),
        (blank(INT8, (4, 4)), nz_blank(format=4), RUNTIME, "FRACTAL_Z"),
        (blank(UINT8, (4, 4)), nz_blank(), INVALID, "dtype of dstTensor"),
        (blank(INT8, (4, 5)), nz_blank(), INVALID, "(4, 5)"),
        (blank(INT8, (4, 4), (1, 4)), nz_blank(), INVALID, "contiguous"),
        (blank(INT8, (4, 4)), nz_blank(storage=(1, 1, 16, 16)), INVALID, "last storage axis"),
        (blank(INT8, (4, 4)), nz_blank(format=C0_32), INVALID, "ACL_FORMAT_FRACTAL_NZ with 32"),
        (blank(INT8, (4, 4)), nz_blank(storage=(2, 1, 16, 32)), INVALID, "storage shape (1, 1, 16, 32)"),
        (nz_blank(storage=(512,)), blank(INT8, (4, 4)), INVALID, "srcTensor must have storage shape"),
        (nz_blank(storage=()), blank(INT8, (4, 4)), INVALID, "srcTensor must have storage shape"),
    ],
)
def test_illegal_casts(source, destination, status, words):
    with quantemu.soc(A5):
        assert_refused(plan(CAST, source, destination), status, words)


@pytest.mark.parametrize("label", [aclnn.ACL_FORMAT_ND, aclnn.ACL_FORMAT_NCHW])
def test_950_casts_float32_to_fractals_of_eight(label):
    values = np.arange(128 * 64, dtype=np.float32).reshape(128, 64)
    source = aclnn.aclCreateTensor(values.shape, aclnn.ACL_FLOAT, None, 0, label, None, values)
    with quantemu.soc("Ascend950"):
        shape, _, actual, status = aclnn.aclnnNpuFormatCastCalculateSizeAndFormat(source, 29, aclnn.ACL_FLOAT)
        assert (shape, actual, status) == ((8, 8, 16, 8), 29, 0)
        out = np.zeros(shape, np.float32)
        run("aclnnNpuFormatCast", source, aclnn.aclCreateTensor(values.shape, aclnn.ACL_FLOAT, None, 0, 29, shape, out))
    np.testing.assert_array_equal(out, values.reshape(8, 16, 8, 8).transpose(2, 0, 1, 3))
