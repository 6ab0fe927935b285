"""The TOML case file, and tensors given beside it."""

from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest

import quantemu
from quantemu.cases import MODES, CaseError, CaseTensor, load_case, new_case, read_dump, save_case, write_tensor
from quantemu.layouts import pack_nibbles, unpack_nibbles, unpair_mx_scales

CASE = """\
version = 1
operator = "aclnnQuantMatmulV5"
soc = "Ascend910B"

[attributes]
transposeX2 = true

[inputs]
x1 = "x1.npy"
x2 = { file = "权重.bin", dtype = "int8", shape = [3, 2] }
x2Scale = { values = [0.5, 2, 1], dtype = "float32" }

[outputs]
out = "bfloat16"
"""
PRODUCT = [[2.5, 22, 17]]


@pytest.fixture
def write(tmp_path):
    np.save(tmp_path / "x1.npy", np.int8([[1, 2]]))
    np.int8([[1, 2], [3, 4], [5, 6]]).tofile(tmp_path / "权重.bin")

    def write(text=CASE, encoding="utf-8"):
        (tmp_path / "case.toml").write_bytes(text.encode(encoding))
        return tmp_path / "case.toml"

    return write


def product(case):
    return case.run()["out"].array().astype(float).tolist()


def test_a_short_case(write, tmp_path):
    assert product(load_case(write())) == product(load_case(tmp_path)) == PRODUCT
    assert load_case(tmp_path).name == tmp_path.name


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "gbk"])
@pytest.mark.parametrize("newline", ["\r\n", "\r"])
def test_as_other_systems_save_it(write, encoding, newline):
    assert product(load_case(write(CASE.replace("\n", newline), encoding), encoding="gbk")) == PRODUCT


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("version = 1", "version = 2", "version 2, but this release reads up to 1"),
        ("version = 1", 'version = "1"', "version must be 1"),
        ("version = 1", "", "version is missing"),
        ("version = 1", "verison = 1", "did you mean 'version'"),
        ("MatmulV5", "MatMull5", "did you mean 'aclnnQuantMatmulV5'"),
        ("QuantMatmulV5", "TransMatmulWeight", "aclnnNpuFormatCast"),
        ("910B", "310P", "unknown SoC"),
        ('soc = "Ascend910B"', "", "pass --soc"),
        ("[inputs]", "[input]", "did you mean 'inputs'"),
        ("transposeX2 = true", "transpose_x2 = true", "did you mean 'transposeX2'"),
        ("transposeX2 = true", 'transposeX2 = "no"', "transposeX2: must be true or false, got 'no'"),
        ("transposeX2 = true", "groupSize = [1, 128]", r"groupSize: must be .* \[m, n, k\]"),
        ("transposeX2 = true", 'accumulator = "fp32"', r"accumulator belongs under \[options\]"),
        ("transposeX2 = true", "transposeX2 = true\ntransposeX2 = false", "not valid TOML"),
        ("[attributes]\ntransposeX2 = true", '[options]\naccumulator = "fp16"', "one of truncating, fp32, rounded"),
        ("x2Scale =", "x2scale =", "did you mean 'x2Scale'"),
        ("shape =", "shpae =", "x2: unknown key 'shpae'; did you mean 'shape'"),
        ("[3, 2]", "[3, -2]", "x2.shape.1: must be greater than or equal to 0, got -2"),
        ("[3, 2]", "[3, 2], strides = [1]", "one entry for each axis"),
        (", shape = [3, 2]", "", "needs a dtype and a shape"),
        ('"int8"', '"itn8"', "did you mean 'int8'"),
        ('"x1.npy"', '"x3.npy"', "x1: .*x3.npy: No such file"),
        ('"x1.npy"', '"data\\new.npy"', "write / between folders"),
        ('x1 = "x1.npy"', "", "needs the input x1"),
        ("[0.5, 2, 1]", "[0.5, [2], 1]", "must be numbers"),
        ("[0.5, 2, 1]", "[0.5, 2, 1e99]", "not a float32 value"),
        ('out = "bfloat16"', "", "out: it needs a dtype"),
        ('"bfloat16"', '{ dtype = "bf16", file = "../out.bin" }', "without a folder"),
        ("[outputs]", "[outputs", "not valid TOML.* line 13"),
    ],
)
def test_mistakes_are_named(write, old, new, message):
    assert old in CASE
    with pytest.raises(CaseError, match=f"case.toml: .*{message}"):
        load_case(write(CASE.replace(old, new)))


def test_a_refused_call_gets_the_status(write):
    with pytest.raises(quantemu.AclnnError) as caught:
        load_case(write(CASE.replace('"bfloat16"', '"float32"'))).run()
    assert str(caught.value).count("161002") == 1


def test_the_caller_overrules_the_file_and_the_file_the_process(write):
    with quantemu.soc("Ascend950", accumulator="fp32"):
        named = load_case(write())
        overruled = load_case(write(), soc="a3", options={"mx_output_group": "64"})
        unnamed = load_case(write(CASE.replace('soc = "Ascend910B"', "")))
        with named.on_chip():
            assert quantemu.get_options().accumulator == "truncating"
    assert (named.soc, named.options) == ("Ascend910B", {})
    assert (overruled.soc, overruled.options) == ("Ascend910_93", {"mx_output_group": 64})
    assert (unnamed.soc, unnamed.options) == ("Ascend950", {"accumulator": "fp32"})


def test_a_slice_of_a_larger_buffer(write, tmp_path):
    np.int8([[9, 1, 2, 9], [9, 3, 4, 9], [9, 5, 6, 9]]).tofile(tmp_path / "权重.bin")
    case = load_case(write(CASE.replace("[3, 2]", "[3, 2], strides = [4, 1], offset = 1")))
    assert product(case) == PRODUCT
    for form in ("bin", "npy"):
        assert product(load_case(save_case(case, tmp_path / form, form=form))) == PRODUCT


def test_copies_with_changes(write):
    case = load_case(write())
    bias = CaseTensor.from_array(np.int32([1, 0, 0]))
    assert product(case.with_inputs(bias=bias)) == [[3, 22, 17]]
    assert product(case.with_inputs(bias=bias).with_inputs(bias=None)) == product(case) == PRODUCT
    assert replace(case, soc="ascend950pr").with_options(accumulator="fp32").soc == "Ascend950"
    with pytest.raises(CaseError, match="did you mean 'bias'"):
        case.with_inputs(bais=bias)


def test_a_dump_that_the_case_names(write, tmp_path):
    np.array(PRODUCT, ml_dtypes.bfloat16).tofile(tmp_path / "npu.bin")
    case = load_case(write(CASE.replace('"bfloat16"', '{ dtype = "bf16", dump = "npu.bin" }')))
    assert read_dump(case, "out").array().astype(float).tolist() == PRODUCT


@pytest.mark.parametrize("mode", MODES)
def test_output_shapes_may_be_left_out(mode, tmp_path):
    case = new_case(mode, soc=MODES[mode].chips[0].value)
    path = save_case(case, tmp_path)
    head, _, _ = path.read_text().partition("[outputs]")
    lines = [f'{name} = {{ dtype = {int(t.dtype)}, format = "{t.format.name}" }}' for name, t in case.outputs.items()]
    path.write_text("\n".join([head, "[outputs]", *lines]))
    assert {name: str(t) for name, t in load_case(path).run().items()} == {n: str(t) for n, t in case.outputs.items()}


def test_supplying_an_input_that_the_case_lacks(write, tmp_path):
    np.int32([1, 0, 0]).tofile(tmp_path / "b,1.bin")
    assert product(load_case(write(), tensors={"bias": f"{tmp_path}/b,1.bin,dtype=int32,shape=3"})) == [[3, 22, 17]]


def with_checkpoint(case, tmp_path, arrays, suffix=""):
    """Save a case with zeros for some inputs, and load it with those from a checkpoint."""
    blank = {name: replace(case.inputs[name], data=np.zeros_like(case.inputs[name].data)) for name in arrays}
    path = save_case(case.with_inputs(**blank), tmp_path / "case")
    for name, array in arrays.items():
        key = "layer.weight" if name in ("x2", "weight") else "layer.weight_scale"
        write_tensor(tmp_path / f"{name}.safetensors", CaseTensor.from_array(array), key)
    return load_case(path, tensors={name: f"{tmp_path}/{name}.safetensors{suffix}" for name in arrays})


def assert_same_inputs(case, other):
    for name, tensor in case.inputs.items():
        assert np.array_equal(tensor.data, other.inputs[name].data), name


@pytest.mark.parametrize("transposed", [False, True])
def test_a_checkpoint_weight_for_an_nz_argument(tmp_path, transposed):
    case = new_case("pertoken-bf16", soc="A2", k=40, n=24, nz=True, transpose_x2=transposed)
    x2, scale = case.inputs["x2"].array(), case.inputs["x2Scale"].array()
    assert_same_inputs(
        case, with_checkpoint(case, tmp_path, {"x2": x2 if transposed else x2.T, "x2Scale": scale[:, None]})
    )


@pytest.mark.parametrize("packed", [False, True])
def test_a_checkpoint_weight_for_int32_carriers(tmp_path, packed):
    case = new_case("a8w4-channel", k=40, n=24, nz=True)
    nibbles = unpack_nibbles(case.inputs["x2"].array().view(np.uint8))
    weight = pack_nibbles(nibbles).view(np.int8) if packed else nibbles.view(ml_dtypes.int4).astype(np.int8)
    assert_same_inputs(case, with_checkpoint(case, tmp_path, {"x2": weight.T}))


def test_a_packed_weight_that_is_square_in_its_file_is_not_guessed_at(tmp_path):
    case = new_case("a8w4-channel", k=16, n=32)
    arrays = {"x2": case.inputs["x2"].array().view(np.int8).T}
    with pytest.raises(CaseError, match=r"square.*swap_axes=true"):
        with_checkpoint(case, tmp_path, arrays)
    assert_same_inputs(case, with_checkpoint(case, tmp_path, arrays, ":layer.weight,swap_axes=true"))


def test_a_checkpoint_in_mxfp4(tmp_path):
    case = new_case("mx", k=96, n=24, nz=True, dtypes={"x1": "e2m1"})
    weight, scales = pack_nibbles(case.inputs["x2"].codes().T), unpair_mx_scales(case.inputs["x2Scale"].codes(), 0, 3).T
    assert_same_inputs(case, with_checkpoint(case, tmp_path, {"x2": weight, "x2Scale": scales}))


def test_a_checkpoint_of_experts(tmp_path):
    case = new_case("grouped-mxfp8", k=96, n=64, experts=2)
    assert_same_inputs(case, with_checkpoint(case, tmp_path, {"weight": case.inputs["weight"].array().swapaxes(1, 2)}))


def test_a_square_checkpoint_weight_is_not_guessed_at(tmp_path):
    case = new_case("int8-bf16", soc="A2", k=32, n=32, nz=True)
    arrays = {"x2": case.inputs["x2"].array().T}
    with pytest.raises(CaseError, match=r"square.*swap_axes=true"):
        with_checkpoint(case, tmp_path, arrays)
    assert_same_inputs(case, with_checkpoint(case, tmp_path, arrays, ":layer.weight,swap_axes=true"))


@pytest.mark.parametrize("file", ["w.npy", "w.safetensors"])
def test_no_square_weight_is_guessed_at_where_an_oblong_one_would_be_turned(tmp_path, file):
    case = new_case("int8-bf16", soc="A2", k=32, n=32)
    write_tensor(tmp_path / file, CaseTensor.from_array(case.inputs["x2"].array().T), "weight")
    path = save_case(case, tmp_path / "case")
    with pytest.raises(CaseError, match=r"square.*swap_axes=true"):
        load_case(path, tensors={"x2": tmp_path / file})
    assert_same_inputs(case, load_case(path, tensors={"x2": f"{tmp_path / file},swap_axes=true"}))


def test_an_int8_weight_is_not_taken_for_fp8_unless_told(tmp_path):
    case = new_case("mx")
    np.save(tmp_path / "w.npy", case.inputs["x2"].codes().view(np.int8))
    with pytest.raises(CaseError, match="say dtype=float8_e4m3fn"):
        load_case(save_case(case, tmp_path), tensors={"x2": tmp_path / "w.npy"})
    assert_same_inputs(case, load_case(tmp_path, tensors={"x2": f"{tmp_path}/w.npy,dtype=e4m3"}))


@pytest.mark.parametrize("scale", ['{ values = [1, 2, 1], dtype = "uint64" }', '"s.npy"'])
def test_plain_integers_are_not_scale_words(write, tmp_path, scale):
    np.save(tmp_path / "s.npy", np.int64([1, -2, 1]))
    with pytest.raises(CaseError, match="plain integers up to 2"):
        load_case(write(CASE.replace('{ values = [0.5, 2, 1], dtype = "float32" }', scale)))


def test_a_vast_call_is_checked_before_it_is_filled(write):
    vast = "{ values = 1, dtype = 'int8', shape = [1000000, 1000000000] }"
    text = CASE.replace('"x1.npy"', vast).replace('{ file = "权重.bin", dtype = "int8", shape = [3, 2] }', vast)
    with pytest.raises(quantemu.AclnnError):
        load_case(write(text))


def test_an_attribute_can_be_overruled(write):
    case = load_case(write(CASE.replace("transposeX2 = true", "")), attributes={"transposeX2": True})
    assert product(case) == PRODUCT
