"""Forcing a code path."""

import pytest
from support.child_python import child_output, run_child

import quantemu


@pytest.mark.parametrize("path", quantemu.available_isas())
def test_a_path_can_be_forced(path):
    assert child_output("import quantemu; print(quantemu.get_isa())", QUANTEMU_ISA=path) == path


@pytest.mark.parametrize("path", sorted({"avx2", "avxvnni", "avx512", "neon", "sse9"} - set(quantemu.available_isas())))
def test_a_path_that_cannot_run_is_a_clear_error(path):
    finished = run_child("import quantemu; quantemu.get_isa()", QUANTEMU_ISA=path)
    assert finished.returncode == 1
    assert all(word in finished.stderr.splitlines()[-1] for word in ("QUANTEMU_ISA", path, "portable"))
    before = quantemu.get_isa()
    with pytest.raises(ValueError, match=path):
        quantemu.set_isa(path)
    assert quantemu.get_isa() == before
