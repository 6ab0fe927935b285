"""The csv cases and data folders of the vendor's ops-test-kit."""

import csv
import io
import tracemalloc
from dataclasses import replace

import numpy as np
import pytest
from support.vendor_files import ttk_dtype, ttk_row, write_csv, write_ttk_data

import quantemu
from quantemu.cases import (
    MODES,
    CaseError,
    CaseTensor,
    Tolerance,
    find_cases,
    load_case,
    new_case,
    read_dump,
    save_results,
)
from quantemu.formats import DType

CSV = """\
testcase_name,api_name,tensor_view_shapes,tensor_dtypes,attributes,precision_tolerances,remark
small,aclnnQuantMatmulV3,"((1,2),(3,2),(3,),None,None,(1,3))","('int8','int8','fp32',None,None,'bf16')",\
"{'transposeX2': True, 'x1': [[1,2]], 'x2': [[1,2],[3,4],[5,6]], 'scale': [0.5,2,1]}","((0.001,0.002),)",按通道量化
"""
SEEDED = {
    "testcase_name": "seeded",
    "api_name": "aclnnQuantMatmulV5",
    "tensor_view_shapes": "((8,64),(64,16),(8,),(16,),None,None,None,None,None,(8,16))",
    "tensor_dtypes": "('int8','int8','float32','float32',None,None,None,None,None,'float16')",
}


def load_text(tmp_path, text, encoding="utf-8"):
    (tmp_path / "a.csv").write_bytes(text.encode(encoding))
    return load_case(tmp_path / "a.csv", soc="A2", encoding=encoding)


def rewritten(change=list, **dialect):
    text = io.StringIO()
    csv.writer(text, **dialect).writerows(map(change, csv.reader(io.StringIO(CSV))))
    return text.getvalue()


def assert_reproduces_its_dumps(case):
    for name, output in case.run().items():
        assert np.array_equal(output.data, read_dump(case, name).data)


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        pytest.param(CSV, "utf-8", id="clean"),
        pytest.param(CSV.replace("\n", "\r\n"), "utf-8-sig", id="excel"),
        pytest.param(CSV, "gbk", id="chinese excel"),
        pytest.param(rewritten(delimiter="\t"), "utf-16", id="unicode text"),
        pytest.param(rewritten(delimiter=";"), "utf-8", id="semicolons"),
        pytest.param(rewritten(quoting=csv.QUOTE_ALL), "utf-8", id="all quoted"),
        pytest.param(rewritten(lambda row: row[::-1]), "utf-8", id="other order"),
        pytest.param(rewritten(lambda row: ["", *(f" {cell} " for cell in row), ""]), "utf-8", id="padded"),
        pytest.param(f"Cases of May,,\n\n{CSV},,,\n# the end\n", "utf-8", id="title and notes"),
        pytest.param(CSV + CSV, "utf-8", id="joined twice"),
        pytest.param(CSV.replace("testcase_name", "Testcase Name"), "utf-8", id="typed header"),
    ],
)
def test_a_csv_as_people_save_it(text, encoding, tmp_path):
    case = load_text(tmp_path, text, encoding)
    assert case.run()["out"].array().astype(float).tolist() == [[2.5, 22, 17]]
    assert (case.name, case.seeded, case.tolerances) == ("small", (), {"out": Tolerance(0.001, 0.002)})


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("api_name", "op_name", "input_shapes is missing"),
        ("testcase_name", "name", "not a TTK csv"),
        ("tensor_dtypes", "dtypes", "tensor_dtypes is missing"),
        ("attributes", "atributes", "did you mean 'attributes'"),
        ("remark", "attributes", "appears twice"),
        ("aclnnQuantMatmulV3", "aclnnQuantMatmulV9", r"line 2 \(small\).*unknown operator"),
        ("(3,),None,None,", "(3,),", "a shape or None for each of x1, x2, scale, offset, bias, out; got 4"),
        ("'fp32'", "None", "scale: it has a shape, but no dtype"),
        ("'bf16'", "'bf61'", "out: dtype: unknown dtype"),
        ("'transposeX2'", "'transposeX3'", "did you mean 'transposeX"),
        ("True", "print(1)", "attributes is not a Python literal"),
        ('"((0.001,0.002),)"', "((0.001,0.002),)", "more cells than the header"),
        ('"((0.001,0.002),)"', "NaN", "precision_tolerances must be finite and not negative"),
        ('"((0.001,0.002),)"', '"0,001"', "write a decimal with a point"),
        ("按通道量化", '"open\nnext,aclnnQuantMatmulV3,((1 2))', "check the double quotes"),
        ("按通道量化", "\nsmall,aclnnQuantMatmulV4,(),()", "lines 2 and 3 are both named 'small'"),
    ],
)
def test_mistakes_are_named(old, new, message, tmp_path):
    assert old in CSV
    with pytest.raises(CaseError, match=message):
        load_text(tmp_path, CSV.replace(old, new))


@pytest.mark.parametrize("mode", MODES)
def test_every_mode_with_its_data_folder(mode, tmp_path):
    case = new_case(mode, soc=MODES[mode].chips[0].value)
    folder = write_ttk_data(tmp_path / "data" / mode, case)
    path = write_csv(tmp_path / "a.csv", [ttk_row(case, soc_series=case.soc), SEEDED])
    for loaded in (load_case(folder), load_case(path, select=mode, data=folder.parent)):
        assert (loaded.soc, loaded.attributes, loaded.seeded) == (case.soc, case.attributes, ())
        assert_reproduces_its_dumps(loaded)


@pytest.mark.filterwarnings("ignore::quantemu.QuantemuWarning")
@pytest.mark.parametrize("mode", MODES)
def test_every_mode_without_data(mode, tmp_path):
    case = new_case(mode, soc=MODES[mode].chips[0].value)
    loaded = load_case(write_csv(tmp_path / "a.csv", [ttk_row(case)]), soc=case.soc)
    assert loaded.seeded == tuple(case.inputs)
    assert len(np.unique(next(iter(loaded.run().values())).codes())) > 1


@pytest.mark.parametrize("suffix", [".bin", ".npy", ".pt"])
def test_nz_data_in_each_form(suffix, tmp_path):
    if suffix == ".pt":
        pytest.importorskip("torch")
    case = new_case("pertoken-bf16", soc="A2", k=40, n=24, nz=True, bias=True)
    write_ttk_data(tmp_path / case.name, case, suffix)
    assert_reproduces_its_dumps(load_case(write_csv(tmp_path / "a.csv", [ttk_row(case)]), soc="A2"))


def test_a_file_holds_the_storage_and_not_the_view(tmp_path):
    case = new_case("int8-bf16", soc="A2", k=32, n=32)
    view = case.with_inputs(x2=replace(case.inputs["x2"], strides=(1, 32)))
    folder = write_ttk_data(tmp_path / case.name, view)
    (folder / "input_1_int8.bin").unlink()
    np.save(folder / "input_1_int8.npy", case.inputs["x2"].array())
    assert_reproduces_its_dumps(load_case(write_csv(tmp_path / "a.csv", [ttk_row(view)]), soc="A2"))


def test_unpacked_4_bit_data(tmp_path):
    case = new_case("a4w4-static", soc="A2")
    case.inputs["x1"].array().tofile(write_ttk_data(tmp_path / case.name, case) / "input_0_int4.bin")
    assert_reproduces_its_dumps(load_case(write_csv(tmp_path / "a.csv", [ttk_row(case)]), soc="A2"))


def test_files_that_the_csv_names(tmp_path):
    case = new_case("int8-bf16", soc="A2", operator="QuantMatmulV3")
    files = [f"kept/{file.name}" for file in sorted(write_ttk_data(tmp_path / "kept", case).iterdir())]
    row = ttk_row(case, manual_golden_binaries=files[0], manual_tensor_binaries=repr(tuple(files[1:4])))
    assert_reproduces_its_dumps(load_case(write_csv(tmp_path / "a.csv", [row]), soc="A2"))


def test_data_that_disagrees_with_its_row(tmp_path):
    case = new_case("int8-bf16", soc="A2", bias=True)
    folder = write_ttk_data(tmp_path / case.name, case)
    with pytest.raises(CaseError, match="no csv nearby"):
        load_case(folder)
    with pytest.raises(CaseError, match=r"the csv has no bias, but .*input_8_int32.bin"):
        load_case(write_csv(tmp_path / "a.csv", [ttk_row(case.with_inputs(bias=None))]), soc="A2")
    path = write_csv(tmp_path / "a.csv", [ttk_row(case)])
    moved = (folder / "input_3_float32.bin").rename(folder / "input_3_int32.bin")
    with pytest.raises(CaseError, match="says int32, but the tensor is float32"):
        load_case(path, soc="A2")
    moved = moved.rename(tmp_path / "scale.bin")
    with pytest.raises(CaseError, match="has data, but none for x2Scale"):
        load_case(path, soc="A2")
    assert_reproduces_its_dumps(load_case(path, soc="A2", tensors={"x2Scale": moved}))


def test_seeded_data_follows_the_name_however_its_accents_are_stored(tmp_path):
    rows = ([SEEDED | {"testcase_name": name}] for name in ("caf\xe9", "cafe\u0301", "tea"))
    data = [load_case(write_csv(tmp_path / "a.csv", row), soc="A2").inputs["x1"].data.tobytes() for row in rows]
    assert data[0] == data[1] != data[2]


def test_seeded_data_follows_the_ranges_and_is_saved(tmp_path):
    ranges = "((-5, 5, 127), (0, 1), (0.5, 1), (None, 0))"
    path = write_csv(tmp_path / "a.csv", [SEEDED | {"input_data_ranges": ranges}])
    case = load_case(path, soc="A2")
    x1, x2, x1_scale, x2_scale = (tensor.array() for tensor in case.inputs.values())
    assert (set(x1.flat), set(x2.flat)) == ({*range(-5, 6), 127}, {0, 1})
    assert 0.5 <= x1_scale.min() < x1_scale.max() <= 1
    assert -2 <= x2_scale.min() < x2_scale.max() <= 0
    assert np.array_equal(load_case(path, soc="A2").inputs["x1"].array(), x1)
    for soc in ("A2", "Ascend950"):
        out = save_results(replace(case, soc=soc), replace(case, soc=soc).run())["out"]
        assert out == tmp_path / "golden" / "seeded" / "out.bin"
        assert load_case(out.parent).run()["out"].data.tobytes() == out.read_bytes()
    (out.parent / "x1.bin").write_bytes(b"mine")
    with pytest.raises(CaseError, match=r"x1\.bin is not an earlier result"):
        save_results(case, case.run())


def test_a_refused_row_makes_no_data(tmp_path):
    row = SEEDED | {"tensor_view_shapes": SEEDED["tensor_view_shapes"].replace("(8,64)", "(8000000,6400000)")}
    with pytest.raises(quantemu.AclnnError):
        load_case(write_csv(tmp_path / "a.csv", [row]), soc="A2")


def test_filters_and_selection(tmp_path):
    cells = {
        "all": {},
        "off": {"is_enabled": "FALSE"},
        "new": {"soc_series": "Ascend950"},
        "not_new": {"soc_series": "-Ascend950"},
        "other": {"soc_series": "('Ascend310P',)"},
    }
    path = write_csv(tmp_path / "a.csv", [SEEDED | {"testcase_name": name} | more for name, more in cells.items()])

    def running(**arguments):
        return [found.name for found in find_cases(path, **arguments) if not found.skipped]

    assert running(soc="A2") == ["all", "not_new"]
    assert running(soc="A5") == ["all", "new"]
    assert running(select="*new") == ["new", "not_new"]
    assert running(select="off") == ["off"]
    assert load_case(path, select="new").soc == "Ascend950"
    with pytest.raises(CaseError, match="3 cases; pick one with --case"):
        load_case(path)
    with pytest.raises(CaseError, match="no case to run"):
        find_cases(path, select="o*")


def test_a_remark_of_several_lines_may_mention_an_operator(tmp_path):
    assert load_text(tmp_path, CSV.replace("按通道量化", '"see\nthe aclnnQuantMatmulV5 manual (3)"')).name == "small"


@pytest.mark.parametrize(
    "row", ['"next,aclnnQuantMatmulV3,""((1,2),(3,2))"""', "next;aclnnQuantMatmulV3;((1,2),(3,2))"]
)
def test_a_row_in_one_cell_is_not_dropped_as_a_note(tmp_path, row):
    with pytest.raises(CaseError, match="line 3: the whole row is in its first cell"):
        load_text(tmp_path, f"{CSV}{row}\n")


def test_later_columns_of_attributes_win(tmp_path):
    text = CSV.replace("'transposeX2': True", "'transposeX2': False").replace("remark", "attributes9")
    assert load_text(tmp_path, text.replace("按通道量化", "{'transposeX2':True}")).attributes["transposeX2"]


def test_an_attribute_that_is_no_parameter_is_named_and_ignored(tmp_path):
    with pytest.warns(quantemu.QuantemuWarning, match="'note' is ignored"):
        load_text(tmp_path, CSV.replace("{'transposeX2'", "{'note': 1, 'transposeX2'"))


@pytest.mark.parametrize("folder", ["m_2-e5aae2185cf5", "manual_data/m_2-e5aae2185cf5", "m=2"])
def test_the_folder_of_a_name_that_is_no_file_name(folder, tmp_path):
    case = replace(new_case("int8-bf16", soc="A2"), name="m=2")
    write_ttk_data(tmp_path / folder, case)
    for path in (write_csv(tmp_path / "a.csv", [ttk_row(case), SEEDED]), tmp_path / folder):
        assert_reproduces_its_dumps(load_case(path, soc="A2", select="m=2"))


def test_a_file_of_another_shape_is_not_reshaped(tmp_path):
    case = new_case("int8-bf16", soc="A2", m=4)
    folder = write_ttk_data(tmp_path / case.name, case)
    path = write_csv(tmp_path / "a.csv", [ttk_row(case)])
    golden = next(folder.glob("golden*")).rename(folder / "golden_0_bf16__shape_64x4.bin")
    with pytest.raises(CaseError, match="says the shape 64x4"):
        read_dump(load_case(path, soc="A2"), "out", golden)
    (folder / "input_1_int8.bin").unlink()
    np.save(folder / "input_1_int8.npy", case.inputs["x2"].array().T)
    with pytest.raises(CaseError, match="its axes are in the other order"):
        load_case(path, soc="A2")


@pytest.mark.parametrize(
    ("limits", "wanted"),
    [("(nan,nan)", {"nan"}), ("(inf,inf)", {"inf"}), ("(1,1,nan,-inf,float('inf'))", {"1.0", "nan", "inf", "-inf"})],
)
def test_ranges_with_nan_and_infinity(limits, wanted, tmp_path):
    row = SEEDED | {"input_data_ranges": f"((0,1),(0,1),{limits})"}
    scales = load_case(write_csv(tmp_path / "a.csv", [row]), soc="A2").inputs["x1Scale"].array()
    assert set(map(str, scales)) == wanted


def test_seeding_needs_little_more_than_the_tensors(tmp_path):
    shapes = SEEDED["tensor_view_shapes"].replace("(8,", "(200000,")
    path = write_csv(tmp_path / "a.csv", [SEEDED | {"tensor_view_shapes": shapes}])
    tracemalloc.start()
    size = load_case(path, soc="A2").inputs["x1"].nbytes
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2 * size


def kernel_row(name, inputs, outputs, **attributes):
    """`inputs` are CaseTensors or None, in the kernel's order."""
    row = {"testcase_name": "case", "op_name": name, "attributes": repr(attributes)}
    for side, tensors in (("input", inputs), ("output", outputs)):
        row[f"{side}_shapes"] = repr([t and t.buffer_shape for t in tensors])
        row[f"{side}_ori_shapes"] = repr([t and t.shape for t in tensors])
        row[f"{side}_dtypes"] = repr([ttk_dtype(t) if t else "int8" for t in tensors])
        row[f"{side}_formats"] = repr(["FRACTAL_NZ" if t and t.is_nz else "ND" for t in tensors])
    return row


def load_with_data(tmp_path, row, inputs, soc="Ascend950"):
    (tmp_path / "case").mkdir()
    for position, tensor in enumerate(inputs):
        name = f"input_{position}_{ttk_dtype(tensor) if tensor else 'none'}.bin"
        (tmp_path / "case" / name).write_bytes(tensor.data if tensor else b"")
    return load_case(write_csv(tmp_path / "a.csv", [row]), soc=soc)


def assert_same_outputs(case, other):
    assert [t.data.tobytes() for t in case.run().values()] == [t.data.tobytes() for t in other.run().values()]


@pytest.mark.parametrize(
    ("kernel", "mode", "choices", "order", "attributes"),
    [
        ("quant_batch_matmul_v3", "pertoken-bf16", {"bias": True}, "x1 x2 x2Scale - bias x1Scale", {"dtype": 27}),
        (
            "quant_batch_matmul_v4",
            "mx-a8w4",
            {"nz": True, "bias": True},
            "x1 x2 bias x1Scale x2Scale - - - - -",
            {"dtype": -1, "compute_type": -1, "transpose_x2": True, "group_size": 32},
        ),
        (
            "grouped_matmul",
            "gmm-mxfp8",
            {},
            "x weight - scale - - - groupList perTokenScale",
            {"split_item": 3, "group_type": 0, "group_list_type": 1, "transpose_weight": False},
        ),
        ("swi_glu", "swiglu", {}, "x", {"dim": -1}),
        ("quantize", "quantize", {}, "x scales zeroPoints", {"dtype": "torch.qint8"}),
        ("ascend_quant_v2", "ascend-quant", {}, "x scale offset", {"round_mode": "round", "dst_type": 2}),
        ("dynamic_quant", "dynamic-quant", {}, "x - -", {"dst_type": 2}),
        ("dynamic_quant_v2", "dynamic-quant-asymmetric", {}, "x - -", {}),
        ("dynamic_mx_quant", "dynamic-mx-quant", {"attributes": {"scaleAlg": 1}}, "x", {"scale_alg": 1}),
        ("dynamic_block_quant", "dynamic-block-quant", {}, "x", {"col_block_size": 128}),
    ],
)
def test_a_kernel_row_is_its_aclnn_call(kernel, mode, choices, order, attributes, tmp_path):
    case = new_case(mode, soc="Ascend950", **choices)
    inputs = [case.inputs.get(name) for name in order.split()]
    row = kernel_row(kernel, inputs, list(case.outputs.values()), **attributes)
    assert_same_outputs(load_with_data(tmp_path, row, inputs), case)


def test_the_kernel_whose_scale_is_an_attribute(tmp_path):
    x = CaseTensor.from_array(np.float16([1, -3, 2047]))
    attributes = {"scale": 0.2, "offset": 0.5, "sqrt_mode": True, "round_mode": "Floor"}
    row = kernel_row("ascend_quant", [x], [CaseTensor.empty("int8", (3,))], **attributes)
    assert load_with_data(tmp_path, row, [x]).run()["y"].array().tolist() == [0, 0, 82]
    with pytest.raises(CaseError, match="computes in float16"):
        load_case(tmp_path / "a.csv", soc="A2")


@pytest.mark.parametrize("mode", ["pertoken-bf16", "a4w4-static", "mx"])
def test_an_end_to_end_row_is_its_aclnn_call(mode, tmp_path):
    pytest.importorskip("torch")
    case = new_case(mode, soc="Ascend950", bias=True)
    inputs = [case.inputs.get(name) for name in ("x1", "x2", "x2Scale", "x2Offset", "x1Scale", "bias")]
    if mode == "a4w4-static":  # torch_npu takes INT4 only in INT32
        inputs[:2] = [CaseTensor(DType.ACL_INT32, (t.shape[0], t.shape[1] // 8), data=t.data) for t in inputs[:2]]
    row = {
        "testcase_name": "case",
        "api_name": "torch_npu.npu_quant_matmul",
        "tensor_view_shapes": repr([t and t.shape for t in inputs]),
        "tensor_dtypes": repr([t and ttk_dtype(t) for t in inputs]),
        "attributes": repr({"output_dtype": 5 if mode == "a4w4-static" else "torch.bfloat16"}),
    }
    seeded = load_case(write_csv(tmp_path / "a.csv", [row]), soc="Ascend950")
    assert len(np.unique(seeded.run()["out"].codes())) > 100
    assert_same_outputs(load_case(save_results(seeded, seeded.run())["out"].parent), seeded)
    assert_same_outputs(load_with_data(tmp_path, row, inputs), case)


@pytest.mark.parametrize("place", ["Row", "prepared/row", "."])
def test_data_that_lies_a_little_off_is_not_replaced_by_seeded_data(place, tmp_path):
    case = replace(new_case("pertoken-bf16", soc="A2"), name="row")
    folder = write_ttk_data(tmp_path / "a" / place, case)
    path = write_csv(tmp_path / "a" / "a.csv", [ttk_row(case)])
    if not (tmp_path / "a" / "row").exists():  # as it does where names have no letter case
        with pytest.raises(CaseError, match="looks like its data"):
            load_case(path, soc="A2")
    assert_reproduces_its_dumps(load_case(path, soc="A2", data=folder))


def test_another_csvs_data_is_not_this_ones(tmp_path):
    case = replace(new_case("pertoken-bf16", soc="A2"), name="row")
    write_ttk_data(tmp_path / "other" / "row", case)
    write_csv(tmp_path / "other" / "a.csv", [ttk_row(case)])
    assert load_case(write_csv(tmp_path / "a.csv", [ttk_row(case)]), soc="A2").seeded


def test_goldens_and_tolerances_follow_output_tensor_indexes(tmp_path):
    case = new_case("dynamic-quant-asymmetric", soc="A2")
    folder = write_ttk_data(tmp_path / case.name, case)
    row = ttk_row(case, output_tensor_indexes="(3,5,4)", precision_tolerances="(None,(0.5,0.5),None)")
    loaded = load_case(write_csv(tmp_path / "a.csv", [row]), soc="A2")
    assert loaded.dumps["offsetOut"].name.startswith("golden_1")
    assert loaded.tolerances == {"offsetOut": Tolerance(0.5, 0.5)}
    (folder / "golden_3_int8.bin").touch()
    with pytest.raises(CaseError, match=r"but there is .*golden_3"):
        load_case(tmp_path / "a.csv", soc="A2")


def test_a_column_named_like_a_parameter_gets_a_warning(tmp_path):
    with pytest.warns(quantemu.QuantemuWarning, match="to set transposeX2, put it in the column attributes"):
        load_case(write_csv(tmp_path / "a.csv", [SEEDED | {"transposeX2": "True"}]), soc="A2")


def test_values_of_a_tensor_that_has_no_shape_are_not_dropped(tmp_path):
    pytest.importorskip("torch")
    row = {"testcase_name": "a", "api_name": "torch_npu.npu_dynamic_quant", "tensor_view_shapes": "((1,2),)"}
    row |= {"tensor_dtypes": "('fp16',)", "attributes": "{'smooth_scales': [2, 2]}"}
    with pytest.raises(CaseError, match="values for smooth_scales, but the row gives it no shape"):
        load_case(write_csv(tmp_path / "a.csv", [row]), soc="A2")


def test_a_name_that_is_too_long_for_a_folder(tmp_path):
    path = write_csv(tmp_path / "a.csv", [SEEDED | {"testcase_name": "量" * 100 + end} for end in "ab"])
    cases = [found.load() for found in find_cases(path, soc="A2")]
    assert len({save_results(case, case.run())["out"] for case in cases}) == 2


def test_a_row_whose_output_fits_in_no_memory_is_refused_before_it_is_seeded(tmp_path):
    shapes = "((2000000000,1),(1,65535),(2000000000,),(65535,),None,None,None,None,None,(2000000000,65535))"
    with pytest.raises(MemoryError, match="out is float16"):
        load_case(write_csv(tmp_path / "a.csv", [SEEDED | {"tensor_view_shapes": shapes}]), soc="A2")
