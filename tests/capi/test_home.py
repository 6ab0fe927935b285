"""quantemu cann-home: what it writes, what it leaves alone, and what it says is missing."""

import shutil
import subprocess
import sys
import sysconfig

import pytest
from support.command_line import quantemu

from quantemu.capi import home as writing
from quantemu.capi.library import connect
from quantemu.capi.sources import headers


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    ("header", "text"),
    [
        ("quantize", "aclDataType dtype, int32_t axis, aclTensor* out, uint64_t* workspaceSize"),
        ("ascend_quant", "const char* roundMode, int32_t dstType, const aclTensor* y"),
        ("quant_matmul_v4", "bool transposeX2, const aclTensor* out"),
        ("quant_matmul_v5", "int64_t groupSize, aclTensor* out"),
        ("dynamic_quant_v4", "float dstTypeMax, const aclTensor* yOut"),
        ("dynamic_mx_quant_v2", ", char* roundModeOptional, int64_t dstType"),
        ("grouped_matmul_v5", ", aclIntArray* tuningConfig, aclTensorList* out"),
        ("grouped_matmul_activation_quant_weight_nz", "float dstTypeMax, aclTensor* y"),
        ("grouped_matmul_swiglu_quant_weight_nz", "aclnnGroupedMatmulSwigluQuantWeightNZ("),
        ("convert_weight_to_int4_pack", "aclnnConvertWeightToINT4Pack("),
        ("trans_matmul_weight", "GetWorkspaceSize(aclTensor* mmWeightRef"),
        ("trans_matmul_weight", "aclnnCalculateMatmulWeightSizeV2("),
    ],
)
def test_names_and_types_are_those_of_cann(header, text):
    assert text in headers()[f"aclnnop/aclnn_{header}.h"]


def test_the_headers_are_c_too(home):
    source = "".join(f'#include "{name}"\n' for name in headers() if "float4" not in name)
    command = ["cc", "-std=c99", "-Wall", "-Werror", "-fsyntax-only", f"-I{home}/include", "-xc", "-"]
    subprocess.run(command, input=source, text=True, check=True)


def test_a_call_of_the_weight_only_matmul_is_refused_with_the_reason(home):
    source = (
        '#include "aclnnop/aclnn_weight_quant_batch_matmul_v2.h"\nint f() { return aclnnWeightQuantBatchMatmulV2(0); }'
    )
    command = ["cc", "-S", "-o", "-", f"-I{home}/include", "-xc", "-"]
    assert "known only roughly" in subprocess.run(command, input=source, text=True, capture_output=True).stderr


def test_the_script_sets_the_variables(home):
    script = '. "$0/set_env.sh"; echo "$ASCEND_HOME_PATH"; echo "$LD_LIBRARY_PATH"'
    assert subprocess.check_output(["sh", "-c", script, home], env={}, text=True) == f"{home}\n{home}/lib64\n"


def test_an_earlier_folder_is_renewed_until_it_holds_another_file(home, tmp_path, monkeypatch):
    folder = shutil.copytree(home, tmp_path / "copy", symlinks=True)
    monkeypatch.setattr(writing, "_build", lambda files: b"new")
    monkeypatch.setattr(writing, "headers", lambda: {"acl/acl.h": ""})
    quantemu("cann-home", folder)
    assert (folder / "lib64/libopapi.so").read_bytes() == b"new"
    assert [path.name for path in folder.rglob("*.h")] == ["acl.h"]
    (folder / "lib64/libmine.so").write_text("mine")
    assert "holds lib64/libmine.so" in quantemu("cann-home", folder, code=2).output


def test_a_real_toolkit_is_left_alone(tmp_path):
    toolkit, linked = tmp_path / "toolkit", tmp_path / "linked"
    (toolkit / "lib64").mkdir(parents=True)
    (toolkit / "lib64/libascendcl.so").write_text("real")
    linked.mkdir()
    (linked / "lib64").symlink_to(toolkit / "lib64")
    before = contents(tmp_path)
    for folder in toolkit, linked:
        assert "choose a new or empty folder" in quantemu("cann-home", folder, code=2).output
    assert "is not a folder" in quantemu("cann-home", toolkit / "lib64/libascendcl.so", code=2).output
    assert contents(tmp_path) == before


@pytest.mark.usefixtures("home")
def test_what_is_missing_is_named_and_nothing_is_written(tmp_path, monkeypatch):
    def refusal():
        return quantemu("cann-home", tmp_path / "cann", code=2).output

    monkeypatch.setenv("CXX", "false")
    assert "false could not build the library" in refusal()
    monkeypatch.setitem(sysconfig.get_config_vars(), "LDVERSION", "0.0")
    assert "libpython0.0.so.1.0 is not in" in refusal()
    monkeypatch.setattr(sysconfig, "get_path", lambda name: str(tmp_path))
    assert "Python.h is not in" in refusal()
    monkeypatch.setenv("CXX", "no-such-compiler")
    assert "compiler no-such-compiler was not found" in refusal()
    assert not any(tmp_path.iterdir())


@pytest.mark.usefixtures("home")
def test_a_program_is_told_that_its_python_has_gone(tmp_path, monkeypatch, run_program):
    monkeypatch.setattr(sys, "executable", str(tmp_path / "gone/python"))
    quantemu("cann-home", folder := tmp_path / "cann")
    source = '#include "acl/acl.h"\nint main() { return aclInit(0) != 500000 || !aclGetRecentErrMsg(); }'
    flags = [f"-I{folder}/include", f"-L{folder}/lib64", "-lascendcl", "-o", tmp_path / "program"]
    subprocess.run(["cc", "-xc", "-", *flags], input=source, text=True, check=True)
    finished = run_program(tmp_path / "program", LD_LIBRARY_PATH=str(folder / "lib64"))
    assert finished.returncode == 0
    assert finished.stderr.startswith(f"quantemu: error: cannot start {tmp_path}/gone/python: No such file")


def test_a_library_of_another_release_cannot_call_with_other_types(monkeypatch):
    monkeypatch.setattr("quantemu.capi.descriptors.ALLOCATORS", {})
    with pytest.raises(LookupError, match="aclrtFree has changed"):
        connect(0, 0, False)("aclrtFree", "aclError aclrtFree(int devPtr)")
