"""C++ programs that are built against the folder, and start Python themselves."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[2] / "examples" / "cpp"


@pytest.fixture(scope="module")
def scenario(home, run_program, tmp_path_factory):
    program, source = tmp_path_factory.mktemp("scenarios") / "program", Path(__file__).with_name("scenarios.cpp")
    flags = [f"-I{home}/include", f"-I{EXAMPLES}", f"-L{home}/lib64", "-lopapi_nn", "-lnnopbase", "-lascendcl"]
    subprocess.run(["c++", "-pthread", source, *flags, "-o", program], check=True)

    def run(*arguments, code=0, **variables):
        finished = run_program(program, *arguments, **{"QUANTEMU_SOC": "A2", "OMP_NUM_THREADS": "2", **variables})
        assert finished.returncode == code, finished
        return finished

    return run


@pytest.mark.skipif(not shutil.which("cmake"), reason="needs CMake")
def test_the_examples_build_with_cmake_and_check_out(home, run_program, tmp_path):
    subprocess.run(["cmake", "-S", EXAMPLES, "-B", tmp_path], env=os.environ | {"ASCEND_HOME_PATH": home}, check=True)
    subprocess.run(["cmake", "--build", tmp_path], check=True)
    for program, soc, count in ("quant_matmul", "Ascend910B", 15), ("grouped_gelu", "Ascend950", 320):
        finished = run_program(tmp_path / program, QUANTEMU_SOC=soc)
        assert (finished.returncode, finished.stderr) == (0, "")
        assert f"\n0 of {count} outputs differ" in finished.stdout


def test_threads_get_their_own_results_and_messages(scenario):
    prefix, suffix = "1 aclrtSetDevice: deviceId must not be negative, got", "(ACL_ERROR_INVALID_PARAM, 100000)"
    assert scenario("threads").stdout.splitlines() == [f"{prefix} {-1 - i} {suffix}" for i in range(4)]


def test_a_warning_is_printed_once(scenario):
    (line,) = scenario("warn").stderr.splitlines()
    assert line.startswith("quantemu: warning: this call won't deploy")


def test_the_program_keeps_its_rounding_signals_and_locale_and_python_ignores_its_variables(scenario):
    finished = scenario("process", LANG="C.UTF-8", PYTHONHOME="/nowhere")
    assert (finished.stdout, finished.stderr) == ("1 1 C 1\n", "")


def test_a_forked_child_can_call(scenario):
    assert scenario("fork").stderr == ""


def test_a_static_destructor_can_call(scenario):
    assert scenario("exit").stdout == "0\n"


@pytest.mark.parametrize(("soc", "words"), [("", "Set QUANTEMU_SOC"), ("A9", "QUANTEMU_SOC: unknown SoC 'A9'")])
def test_a_missing_or_unknown_chip_is_explained(scenario, soc, words):
    finished = scenario("multiply", code=1, QUANTEMU_SOC=soc)
    (line,) = finished.stderr.splitlines()
    assert words in line
    assert line.removeprefix("quantemu: error: ") in finished.stdout


@pytest.mark.parametrize(("soc", "name"), [("Ascend910B3", "Ascend910B3"), ("a5", "Ascend950"), ("", ""), ("?", "")])
def test_the_soc_name(scenario, soc, name):
    assert scenario("name", QUANTEMU_SOC=soc).stdout == f"{name}\n"


def test_the_fp4_type_rounds_as_the_vendors_does(scenario):
    codes = {0.4: 0, 0.5: 1, 0.8: 1, 0.9: 2, 1.25: 2, 1.75: 4, 2.5: 4, -3: 13, 3.5: 6, 5: 6, 99: 7, -0.0: 8, "nan": 7}
    assert [*map(int, scenario("fp4", *map(str, codes)).stdout.split()[1:])] == [*codes.values()]
