"""Tensor files in every form, as NumPy, PyTorch and safetensors write them."""

import json
import tracemalloc

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from quantemu.cases import CaseError, CaseTensor, load_case, read_tensor, write_tensor
from quantemu.cases.elements import exact_codes
from quantemu.formats import E1M2, E2M1, E4M3, E5M2, E8M0, ELEMENTS, HIF8, INT4, DType, code_values
from quantemu.io.dtypes import code_type, dtype_name

DTYPES = [dtype for dtype in ELEMENTS if dtype is not DType.ACL_BOOL]


def random_codes(dtype, shape):
    return np.random.default_rng(0).integers(0, 2 ** ELEMENTS[dtype].bits, shape, code_type(dtype))


def saved(tmp_path, array):
    np.save(tmp_path / "a.npy", array)
    return tmp_path / "a.npy"


@pytest.mark.parametrize("dtype", DTYPES, ids=dtype_name)
@pytest.mark.parametrize("suffix", [".bin", ".npy", ".safetensors", ".pt"])
def test_every_dtype_and_layout_comes_back(dtype, suffix, tmp_path):
    if suffix == ".pt":
        pytest.importorskip("torch")
    for shape, transposed, c0 in [
        ((6, 10), 0, 0),
        ((6, 10), 1, 0),
        ((3, 5), 0, 0),
        ((18, 34), 0, 32),
        ((18, 34), 1, 32),
    ]:
        codes = random_codes(dtype, shape)
        tensor = CaseTensor.from_array(codes, dtype, transposed=transposed, c0=c0)
        write_tensor(tmp_path / f"a{suffix}", tensor, force=True)
        back = read_tensor(tmp_path / f"a{suffix}", CaseTensor.empty(dtype, shape, transposed=transposed, c0=c0))
        assert np.array_equal(back.data, tensor.data)
        assert np.array_equal(back.codes(), codes)
        if suffix == ".npy":
            assert np.load(tmp_path / "a.npy").itemsize == codes.itemsize


def test_device_layouts():
    nibbles = CaseTensor.from_array(np.array([1, -2, 3, -4, 5, -6, 7, -8], ml_dtypes.int4))
    assert nibbles.data.view("<u4")[0] == 0x87A5C3E1
    matrix = np.zeros((20, 40), np.int8)
    matrix[17, 33] = 1
    assert CaseTensor.from_array(matrix, c0=32).data.argmax() == 1569
    assert CaseTensor.from_array(matrix.T, c0=32, transposed=True).data.argmax() == 1569


@pytest.mark.parametrize("dtype", DTYPES, ids=dtype_name)
@pytest.mark.parametrize("order", "CF")
def test_what_numpy_saves(dtype, order, tmp_path):
    codes = random_codes(dtype, (3, 4))
    path = saved(tmp_path, np.array(codes.view(ELEMENTS[dtype].array_type), order=order))
    assert np.array_equal(read_tensor(path, CaseTensor.empty(dtype, (3, 4))).codes(), codes)


@pytest.mark.parametrize("kind", [">f4", ">f2", ">i4", ">u8"])
def test_big_endian_npy(kind, tmp_path):
    array = np.arange(6).astype(kind)
    assert read_tensor(saved(tmp_path, array), CaseTensor.empty(array.dtype.name, (6,))).array().tolist() == [*range(6)]


@pytest.mark.parametrize("name", ["bfloat16", "float8_e4m3fn", "float8_e5m2", "float8_e8m0fnu", "int64", "float16"])
def test_what_torch_and_safetensors_save_and_load(name, tmp_path):
    torch, safetensors = pytest.importorskip("torch"), pytest.importorskip("safetensors.torch")
    theirs = torch.tensor([[1.0, 2, 4], [8, 16, 32]]).to(getattr(torch, name))
    safetensors.save_file({"other": torch.zeros(3), "layer.w": theirs}, tmp_path / "a.safetensors", {"format": "pt"})
    torch.save({"step": 3, "layer": {"w": theirs.t().contiguous().t()}, "other": torch.zeros(3)}, tmp_path / "a.pt")
    for suffix, load in ((".safetensors", lambda path: safetensors.load_file(path)["w"]), (".pt", torch.load)):
        ours = read_tensor(f"{tmp_path}/a{suffix}:layer.w", CaseTensor.empty(name, (2, 3)))
        assert ours.array().astype(float).tolist() == [[1, 2, 4], [8, 16, 32]]
        write_tensor(tmp_path / f"b{suffix}", ours, "w")
        back = load(tmp_path / f"b{suffix}")
        assert back.dtype is theirs.dtype
        assert torch.equal(back.float(), theirs.float())


def test_every_tensor_of_a_safetensors_file_is_found_among_other_dtypes(tmp_path):
    torch, safetensors = pytest.importorskip("torch"), pytest.importorskip("safetensors.torch")
    names = ["int64", "float32", "bfloat16", "float8_e4m3fn", "float8_e8m0fnu", "int8", "uint8"]
    tensors = {name: torch.full((3 + i,), 2.0**i).to(getattr(torch, name)) for i, name in enumerate(names)}
    others = {"flags": torch.ones(5, dtype=torch.bool), "empty": torch.ones(0), "scalar": torch.tensor(1).half()}
    others["fp4"] = torch.ones(3, dtype=torch.uint8).view(torch.float4_e2m1fn_x2)
    safetensors.save_file(tensors | others, tmp_path / "a.safetensors")
    for i, name in enumerate(names):
        read = read_tensor(f"{tmp_path}/a.safetensors:{name}", CaseTensor.empty(name, (3 + i,)))
        assert read.array().astype(float).tolist() == [2**i] * (3 + i)


def test_packed_fp4_of_torch(tmp_path):
    torch, safetensors = pytest.importorskip("torch"), pytest.importorskip("safetensors.torch")
    pairs = torch.tensor([[0x21, 0x43]], dtype=torch.uint8).view(torch.float4_e2m1fn_x2)
    safetensors.save_file({"w": pairs}, tmp_path / "a.safetensors")
    torch.save(pairs, tmp_path / "a.pt")
    for file in tmp_path.iterdir():
        assert read_tensor(file, CaseTensor.empty(E2M1, (1, 4))).codes().tolist() == [[1, 2, 3, 4]]
        for dtype, shape in ((INT4, (1, 4)), (E2M1, (1, 2))):
            with pytest.raises(CaseError, match="is needed"):
                read_tensor(file, CaseTensor.empty(dtype, shape))


@pytest.mark.parametrize("name", ["w.safetensors", "w.pt"])
def test_a_case_takes_the_dtype_and_shape_of_packed_fp4_from_its_file(tmp_path, name):
    torch, safetensors = pytest.importorskip("torch"), pytest.importorskip("safetensors.torch")
    weight = torch.full((2, 32), 0x42, dtype=torch.uint8).view(torch.float4_e2m1fn_x2)  # 1, 2, 1, 2, ...
    (torch.save if name.endswith(".pt") else safetensors.save_file)({"x2": weight}, tmp_path / name)
    (tmp_path / "case.toml").write_text(f"""
        version = 1
        operator = "aclnnQuantMatmulV5"
        soc = "Ascend950"
        attributes.transposeX2 = true
        outputs.out = "float32"
        [inputs]
        x1 = {{ values = 1, dtype = "e2m1", shape = [1, 64] }}
        x2 = "{name}"
        x1Scale = {{ values = 1, dtype = "e8m0", shape = [1, 1, 2] }}
        x2Scale = {{ values = 1, dtype = "e8m0", shape = [2, 1, 2] }}
    """)
    assert load_case(tmp_path / "case.toml").run()["out"].array().tolist() == [[96, 96]]


def test_a_pt_file_never_runs_code(tmp_path):
    torch = pytest.importorskip("torch")

    class Trap:
        def __reduce__(self):
            return (tmp_path / "ran").mkdir, ()

    torch.save(Trap(), tmp_path / "a.pt")
    with pytest.raises(CaseError, match="could run code"):
        read_tensor(tmp_path / "a.pt", CaseTensor.empty("int8", (1,)))
    assert not (tmp_path / "ran").exists()


def test_an_object_npy_is_refused(tmp_path):
    with pytest.raises(CaseError, match="not a numeric type"):
        read_tensor(saved(tmp_path, np.array([{}])), CaseTensor.empty("int8", (1,)))


@pytest.mark.parametrize("dtype", [INT4, HIF8, E4M3, E5M2, E8M0, E2M1, E1M2], ids=dtype_name)
def test_every_value_of_a_small_type_converts_to_its_code(dtype):
    values = code_values(dtype)
    numbers = ~np.isnan(values)
    codes = exact_codes(values, dtype)
    assert np.array_equal(codes[numbers], np.flatnonzero(numbers))
    assert np.isnan(values[codes[~numbers]]).all()


@pytest.mark.parametrize(
    ("array", "dtype", "wanted"),
    [
        (np.array([1.5, -2], np.float32), "bfloat16", [1.5, -2]),
        (np.array([0x3FC0, 0x4000], np.uint16), "bfloat16", [1.5, 2]),
        (np.array([70000, -3]), "int32", [70000, -3]),
        (np.array([-8, 7], np.int8), "int4", [-8, 7]),
        (np.array([0x78], np.uint8), "int4", [-8, 7]),
        (np.array([[3], [4]], np.int64), "uint64", [3, 4]),
    ],
)
def test_other_dtypes_that_lose_nothing(array, dtype, wanted, tmp_path):
    assert read_tensor(saved(tmp_path, array), CaseTensor.empty(dtype, (2,))).array().astype(float).tolist() == wanted


@pytest.mark.parametrize(
    ("array", "dtype", "message"),
    [
        (np.array([1.5, 0.1], np.float32), "bfloat16", r"element at \[1\] is 0.1"),
        (np.array([1, 2**40]), "int32", r"element at \[1\]"),
        (np.array([8, 0], np.int8), "int4", r"element at \[0\] is 8"),
        (np.array([200, 0], np.uint8), "int8", r"element at \[0\] is 200"),
        (np.array([0x21, 0], np.uint8), "float4_e2m1fn", "at most 15"),
        (np.ones(2, np.float32), "uint64", "trans_quant_param"),
        (np.ones(2, np.int32), "float32", "float32 is needed, but the file holds int32"),
        (np.ones(2, ml_dtypes.bfloat16), "float16", "untyped 2-byte"),
        (np.ones(3, np.int8), "int8", r"holds int8 \[3\], but int8 \[2\] is needed"),
    ],
)
def test_nothing_is_rounded_or_relabelled_in_silence(array, dtype, message, tmp_path):
    with pytest.raises(CaseError, match=message):
        read_tensor(saved(tmp_path, array), CaseTensor.empty(dtype, (2,)))


def test_swapped_axes_are_named_and_can_be_asked_for(tmp_path):
    array = np.arange(6, dtype=np.int8).reshape(2, 3)
    path, like = saved(tmp_path, array), CaseTensor.empty("int8", (3, 2), transposed=True)
    with pytest.raises(CaseError, match="swap_axes=true"):
        read_tensor(path, like)
    assert np.array_equal(read_tensor(f"{path},swap_axes=true", like).array(), array.T)


@pytest.mark.parametrize(
    ("like", "size", "needed", "cause"),
    [
        (CaseTensor.empty("int4", (20, 40)), 800, 400, "unpacked, one to a byte"),
        (CaseTensor.empty("int8", (20, 40)), 400, 800, "packed 4-bit values"),
        (CaseTensor.empty("int8", (20, 40), c0=32), 800, 2048, "lacks the NZ padding"),
        (CaseTensor.empty("int8", (20, 40)), 2048, 800, r"with NZ padding, \[2, 2, 16, 32\]"),
        (CaseTensor.empty("bf16", (20, 40)), 3200, 1600, "4 bytes to an element"),
        (CaseTensor.empty("e8m0", (20, 2, 2)), 60, 80, "odd number of MX scales"),
        (CaseTensor.empty("int8", (20, 40)), 680, 800, r"\[17, 40\] would fit"),
        (CaseTensor.empty("float32", (5,)), 32, 20, "multiple of 32 bytes"),
        (CaseTensor.empty("int8", (20, 40)), 799, 800, "cut short"),
        (CaseTensor.empty("int8", (20, 40)), 0, 800, "empty"),
        (CaseTensor.empty("int8", (10**9, 10**9)), 7, 10**18, "cut short"),
    ],
)
def test_a_wrong_size_gets_both_sizes_and_the_cause(like, size, needed, cause, tmp_path):
    (tmp_path / "a.bin").write_bytes(bytes(size))
    with pytest.raises(CaseError, match=f"has {size} bytes, but .* needs {needed}. Likely cause: .*{cause}"):
        read_tensor(tmp_path / "a.bin", like)


def test_the_remedies_that_size_messages_name(tmp_path):
    values = np.random.default_rng(0).integers(-8, 8, (20, 40), np.int8)
    path = tmp_path / "a.bin"
    for file, settings_, like in [
        (values, "packed=false", CaseTensor.empty("int4", (20, 40))),
        (values & 15, "packed=false,layout=logical", CaseTensor.empty("int4", (20, 40), c0=64)),
        (values, "layout=logical", CaseTensor.empty("int8", (20, 40), c0=32, transposed=True)),
        (values.T, "swap_axes=true", CaseTensor.empty("int8", (20, 40), c0=32)),
    ]:
        file.tofile(path)
        assert np.array_equal(read_tensor(f"{path},{settings_}", like).array().astype(np.int8), values)


def test_a_npy_file_under_a_raw_name_is_recognised(tmp_path):
    saved(tmp_path, np.ones(4, np.int8)).rename(tmp_path / "a.bin")
    with pytest.raises(CaseError, match=r"it is a \.npy file"):
        read_tensor(tmp_path / "a.bin", CaseTensor.empty("int8", (4,)))


def test_a_checkpoint_folder_is_searched_by_key(tmp_path):
    for number in (1, 2):
        write_tensor(tmp_path / f"{number}.safetensors", CaseTensor.from_array(np.int8([number])), f"layer{number}.w")
    assert read_tensor(f"{tmp_path}:layer2.w", CaseTensor.empty("int8", (1,))).array() == 2
    with pytest.raises(CaseError, match=r"did you mean 'layer2\.w'"):
        read_tensor(f"{tmp_path}:layers2.w", CaseTensor.empty("int8", (1,)))
    with pytest.raises(CaseError, match="holds 2 tensors"):
        read_tensor(tmp_path, CaseTensor.empty("int8", (1,)))


@pytest.mark.parametrize(
    "entry",
    [
        {"dtype": "I8", "shape": [10**15], "data_offsets": [0, 10**15]},
        {"dtype": "I8", "shape": [4], "data_offsets": [-4, 0]},
        {"dtype": "I8", "shape": ["4"], "data_offsets": [0, 4]},
        {"dtype": "C64", "shape": [4], "data_offsets": [0, 4]},
        [],
    ],
)
def test_a_bad_safetensors_header(entry, tmp_path):
    header = json.dumps({"w": entry}).encode()
    (tmp_path / "a.safetensors").write_bytes(len(header).to_bytes(8, "little") + header + bytes(4))
    with pytest.raises(CaseError, match="not a safetensors file"):
        read_tensor(tmp_path / "a.safetensors", CaseTensor.empty("int8", (4,)))


@pytest.mark.parametrize("suffix", [".npy", ".safetensors", ".pt"])
def test_a_damaged_file_is_read_or_refused(suffix, tmp_path):
    if suffix == ".pt":
        pytest.importorskip("torch")
    tensor, path = CaseTensor.from_array(np.ones((2, 3), np.float32)), tmp_path / f"a{suffix}"
    write_tensor(path, tensor)
    whole = path.read_bytes()

    @settings(derandomize=True, deadline=None, max_examples=60, database=None)
    @given(st.integers(0, len(whole) - 1), st.none() | st.integers(0, 255))
    def check(place, byte):
        path.write_bytes(whole[:place] + (b"" if byte is None else bytes([byte]) + whole[place + 1 :]))
        try:
            assert read_tensor(path, tensor).data.size == tensor.nbytes
            assert byte is not None
        except CaseError:
            pass

    check()


def test_a_large_file_of_another_dtype_is_converted_in_pieces(tmp_path):
    numbers, like = np.full((2048, 1024), 1.5, np.float32), CaseTensor.empty(E4M3, (2048, 1024))
    path = saved(tmp_path, numbers)
    tracemalloc.start()
    tensor, peak = read_tensor(path, like), tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (tensor.codes() == 0x3C).all()
    assert peak < 12 * numbers.size
    numbers[2000, 7] = 1.51
    with pytest.raises(CaseError, match=r"element at \[2000, 7\]"):
        read_tensor(saved(tmp_path, numbers), like)
