"""Real lists of tensors, and group lists in each form, in case files and csv rows."""

import numpy as np
import pytest
from support.command_line import quantemu
from support.vendor_files import ttk_row, write_csv, write_ttk_data

from quantemu.cases import MODES, CaseError, load_case, new_case, read_dump, save_case

LISTED = ["gmm-int8-bf16", "gmm-a8w4", "gmm-mxfp8", "gmm-mx-a8w4", "grouped-swiglu-a8w8", "grouped-swiglu-a8w4"]


def first_output(case):
    return next(iter(case.run().values())).data.tobytes()


def example(mode, **choices):
    return new_case(mode, soc=MODES[mode].chips[0].value, m=9, experts=3, **choices)


@pytest.mark.parametrize("mode", LISTED)
def test_a_list_gives_what_the_stacked_weights_do(mode, tmp_path):
    case, wanted = example(mode, weight_list=True), first_output(example(mode))
    assert "weight[2]" in case.inputs
    assert first_output(load_case(save_case(case, tmp_path / "case", form="npy"))) == wanted
    path = write_csv(tmp_path / "a.csv", [ttk_row(case)])
    assert load_case(path, soc=case.soc).seeded == tuple(case.inputs)
    write_ttk_data(tmp_path / case.name, case)
    assert first_output(load_case(path, soc=case.soc)) == wanted


def test_one_member_can_be_replaced_but_none_left_out(tmp_path):
    case = example(LISTED[0], weight_list=True)
    path = save_case(case, tmp_path)
    swapped = load_case(path, tensors={"weight[1]": tmp_path / "weight.0.bin"})
    assert np.array_equal(swapped.inputs["weight[1]"].data, case.inputs["weight[0]"].data)
    with pytest.raises(CaseError, match=r"must be weight\[0\], weight\[1\], got weight\[0\], weight\[2\]"):
        case.with_inputs(**{"weight[1]": None})


def test_a_group_list_of_pairs(tmp_path):
    stacked = example("gmm-int8-bf16")
    choices = ["--soc", stacked.soc, "-m", 9, "--experts", 3, "--attribute", "groupListType=2"]
    quantemu("new", "gmm-int8-bf16", tmp_path, *choices)
    quantemu("run", tmp_path)
    case = load_case(tmp_path)
    assert case.inputs["groupList"].shape == (3, 2)
    assert read_dump(case, "out", tmp_path / "golden" / "out.bin").data.tobytes() == first_output(stacked)
    pairs = case.inputs["groupList"].array().tolist()
    typed = load_case(
        write_csv(tmp_path / "a.csv", [ttk_row(case, attributes1=repr({"groupList": pairs}))]), soc=case.soc
    )
    assert typed.inputs["groupList"].array().tolist() == pairs
    seeded = load_case(write_csv(tmp_path / "a.csv", [ttk_row(case)]), soc=case.soc)
    assert seeded.inputs["groupList"].array()[:, 1].sum() == 9
    assert any(first_output(seeded))
