"""Saved results: what they record, what they may replace, and that stored ones still open."""

import json
import os
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import quantemu
from quantemu.cases import (
    CaseError,
    CaseTensor,
    load_case,
    new_case,
    read_dump,
    read_record,
    read_tensor,
    save_case,
    save_results,
)

VERSION_1 = Path(__file__).with_name("version_1")


@pytest.fixture
def case(tmp_path):
    return load_case(save_case(new_case("grouped-mxfp8", m=4, k=64, n=64, experts=2), tmp_path / "case"))


def save(case, *folder, **settings):
    return save_results(case, case.run(), *folder, **settings)


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_a_version_1_case_and_its_result(tmp_path):
    case = load_case(shutil.copytree(VERSION_1, tmp_path / "moved"))
    stored = tmp_path / "moved" / "golden" / "y.bin"
    wanted = [[1, 20, 1.5], [-1, 2, 1.25]]
    assert case.run()["out"].array().tolist() == read_dump(case, "out", stored).array().tolist() == wanted
    old = read_record(stored)
    assert (old["quantemu"], old["soc"], old["options"]["scale_order"]) == ("0.1.0", "Ascend910B", "sequential")
    assert save(case) == {"out": stored}
    assert [read_record(stored)[key] for key in ("inputs", "output")] == [old["inputs"], old["output"]]


def test_a_record_has_the_chip_the_options_and_the_version(case):
    files = save(case.with_options(accumulator="fp32"), form="npy")
    for name, file in files.items():
        record = read_record(file)
        assert (record["soc"], record["quantemu"], record["output"]["name"]) == (case.soc, quantemu.__version__, name)
        assert record["options"] == {**quantemu.get_options()._asdict(), "accumulator": "fp32"}
    file.with_suffix(".npy.json").write_text(json.dumps(record | {"version": 2}))
    with pytest.raises(CaseError, match="upgrade quantemu"):
        read_record(file)


def test_an_edited_case_replaces_its_result(case, tmp_path):
    save(case, tmp_path / "out")
    edited = case.with_inputs(x=new_case("grouped-mxfp8", m=4, k=64, n=64, seed=1).inputs["x"])
    assert save(edited, tmp_path / "out")["y"].read_bytes() == edited.run()["y"].data.tobytes()


@pytest.mark.parametrize("change", [{"seed": 1}, {"attributes": {"scaleAlg": 1}}, {"options": {"accumulator": "fp32"}}])
def test_a_case_of_the_same_name_from_another_file_replaces_nothing(case, change, tmp_path):
    other = new_case("grouped-mxfp8", m=4, k=64, n=64, experts=2, **change)
    save(case, tmp_path / "out")
    with pytest.raises(CaseError, match="not an earlier result of this case"):
        save(load_case(save_case(other, tmp_path / "other" / "case")), tmp_path / "out")


def test_an_earlier_result_is_replaced(case):
    save(case)
    other = case.with_options(mx_output_group=64)
    assert np.array_equal(read_dump(case, "yScale", save(other)["yScale"]).data, other.run()["yScale"].data)


@pytest.mark.parametrize("kind", ["edited", "same bytes", "only a record's name", "another case's"])
def test_any_other_file_needs_force(kind, case, tmp_path):
    other = new_case("grouped-mxfp8", m=4, k=64, n=64, seed=1)
    file = save(other if kind == "another case's" else case, tmp_path / "out")["yScale"]
    record = file.with_suffix(".bin.json")
    if kind == "edited":
        file.write_bytes(b"from the device")
    elif kind == "same bytes":
        record.unlink()
    elif kind == "only a record's name":
        file.unlink()
        record.write_text("{}")
    before = contents(tmp_path)
    with pytest.raises(CaseError, match="not an earlier result of this case"):
        save(case, tmp_path / "out")
    assert contents(tmp_path) == before
    assert save(case, tmp_path / "out", force=True)["yScale"].read_bytes() == case.run()["yScale"].data.tobytes()


def test_the_case_s_own_files_are_never_replaced(case, tmp_path):
    (tmp_path / "alias").symlink_to(tmp_path / "case")
    before = contents(tmp_path / "case")
    with pytest.raises(CaseError, match="never overwritten"):
        save(replace(case, result_names={"yScale": "x.bin"}), tmp_path / "alias", force=True)
    assert contents(tmp_path / "case") == before


@pytest.mark.parametrize(("name", "message"), [("Y.bin", "would both be written"), ("y.npz", "got .npz")])
def test_bad_names(name, message, case):
    with pytest.raises(CaseError, match=message):
        save(replace(case, result_names={"yScale": name}))


def test_a_full_disk_leaves_the_old_files(case, tmp_path, monkeypatch):
    save(case)
    before, room = contents(tmp_path), [None, None]

    def fsync(_):
        if not room:
            raise OSError(28, "No space left on device")
        room.pop()

    monkeypatch.setattr(os, "fsync", fsync)
    with pytest.raises(OSError, match="No space"):
        save(case.with_options(mx_output_group=64))
    assert contents(tmp_path) == before


@pytest.mark.parametrize(("dtype", "shape"), [("e4m3", (64, 4)), ("e5m2", (4, 64))])
def test_a_saved_raw_file_is_read_as_its_record_says(case, dtype, shape):
    file, like = save(case)["y"], CaseTensor.empty(dtype, shape)
    with pytest.raises(CaseError, match=r"its record says that it holds float8_e4m3fn \[4, 64\]"):
        read_tensor(file, like)
    assert read_tensor(f"{file},layout=device", like).data.tobytes() == file.read_bytes()
    assert read_tensor(file, CaseTensor.empty("e4m3", (2, 2, 64))).data.tobytes() == file.read_bytes()
