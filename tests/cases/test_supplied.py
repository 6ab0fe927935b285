"""A file that is supplied in place of an input is read as what it is, or refused."""

from pathlib import Path

import numpy as np
import pytest

from quantemu.cases import CaseError, load_case, new_case, save_case, save_results


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def saved(mode, form="bin", **choices):
    case = new_case(mode, soc="A5", **choices)
    save_case(case, "case", form=form)
    return case


def supplied(name, source):
    return load_case("case", tensors={name: source}).inputs[name].array()


@pytest.mark.parametrize("file", ["w.bin", "w.npy"])
def test_bare_elements_must_say_whether_they_are_in_nz_order(file):
    weight = saved("pertoken-bf16", k=32, n=64, nz=True).inputs["x2"]
    write = (lambda array: array.tofile(file)) if file == "w.bin" else lambda array: np.save(file, array.ravel())
    write(weight.array())
    with pytest.raises(CaseError, match="layout=device for NZ blocks"):
        supplied("x2", file)
    if file == "w.bin":
        assert np.array_equal(supplied("x2", f"{file},layout=logical"), weight.array())
    write(weight.data.view(np.int8))
    for source in (f"{file},layout=device", f"{file},format=NZ", "case/x2.bin"):
        assert np.array_equal(supplied("x2", source), weight.array())


def test_a_square_weight_of_the_case_itself_is_in_its_order():
    weight = saved("pertoken-bf16", "npy", k=32, n=32).inputs["x2"].array()
    assert np.array_equal(supplied("x2", "case/x2.npy"), weight)


def test_a_saved_nd_output_is_not_nz():
    saved("pertoken-bf16", k=32, n=64, nz=True)
    quantizer = new_case("dynamic-quant", soc="A5", m=32, k=64)
    outputs = quantizer.run()
    file = save_results(quantizer, outputs, "out")["yOut"]
    with pytest.raises(CaseError, match=r"record says that it holds int8 \[32, 64\], but int8 \[32, 64\] NZ"):
        supplied("x2", f"{file},format=NZ")
    assert np.array_equal(supplied("x2", f"{file},layout=logical"), outputs["yOut"].array())


def test_a_saved_untyped_array_has_its_records_dtype():
    saved("fp8-dynamic", m=8, k=32, dtypes={"x1": "e4m3"})
    quantizer = new_case("dynamic-quant", soc="A5", m=8, k=32, dtypes={"yOut": "e5m2"})
    outputs = quantizer.run()
    file = save_results(quantizer, outputs, "out", form="npy")["yOut"]
    with pytest.raises(CaseError, match="record says that it holds float8_e5m2"):
        supplied("x1", file)
    assert supplied("x1", f"{file},dtype=e5m2").tobytes() == outputs["yOut"].data.tobytes()


def test_the_dtype_in_a_files_name_counts():
    saved("pertoken-bf16", n=4)
    np.float32([1, 2, 3, 4]).tofile("input_2_int32.bin")
    with pytest.raises(CaseError, match="says int32"):
        supplied("x2Scale", "input_2_int32.bin")
    assert supplied("x2Scale", "input_2_int32.bin,dtype=float32").tolist() == [1, 2, 3, 4]


def test_a_header_is_not_data_even_where_the_size_fits():
    saved("pertoken-bf16", m=8, k=32)
    np.save("x.npy", np.ones(128, np.int8))
    assert Path("x.npy").rename("x.bin").stat().st_size == 256
    with pytest.raises(CaseError, match=r"it is a \.npy file"):
        supplied("x1", "x.bin")


def test_plain_integers_in_a_raw_file_are_not_scale_words():
    saved("int8-static", n=4)
    np.int64([1, 2, 3, 4]).tofile("s.bin")
    with pytest.raises(CaseError, match="plain integers up to 4"):
        supplied("x2Scale", "s.bin")
    assert supplied("x2Scale", "s.bin,layout=device").tolist() == [1, 2, 3, 4]


def test_plain_integers_are_not_a_floats_bits():
    x = saved("swiglu", m=1, k=4, dtypes={"x": "bf16"}).inputs["x"]
    np.save("x.npy", np.int16([[1, -2, 3, 100]]))
    with pytest.raises(CaseError, match="plain integers up to 100"):
        supplied("x", "x.npy")
    np.save("x.npy", x.codes().view(np.int16))
    assert np.array_equal(supplied("x", "x.npy"), x.array())
