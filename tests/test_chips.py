import asyncio
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
from support.quant_matmul import example, phase_one

from quantemu import AclnnError, SocNotChosenError, chips, get_options, get_soc, set_soc, soc


@pytest.fixture(autouse=True)
def _no_chip(monkeypatch):
    monkeypatch.delenv("QUANTEMU_SOC", raising=False)
    set_soc(None)
    yield
    set_soc(None)


@pytest.mark.parametrize(
    ("names", "wanted"),
    [
        (["Ascend910B", "ascend910b3", "ASCEND910B4-1", "Ascend910B2C", "910B", "a2", " Atlas A2\n"], "Ascend910B"),
        (["Ascend910_93", "ascend910_9391", "A3"], "Ascend910_93"),
        (["Ascend950", "ascend950pr", "Ascend950DT", "Ascend950PR_9599", "A5"], "Ascend950"),
    ],
)
def test_names(names, wanted):
    assert {chips.soc_name(name) for name in names} == {wanted}


@pytest.mark.parametrize("name", ["Ascend910", "Ascend310P", "", 950])
def test_unknown_names(name):
    with pytest.raises(ValueError, match="unknown SoC"):
        set_soc(name)


def test_bad_options_change_nothing():
    with pytest.raises(TypeError, match="accumulator, scale_order"):
        set_soc("A2", acumulator="fp32")
    with pytest.raises(ValueError, match="mx_output_group must be one of 32, 64, got 16"):
        set_soc("A2", mx_output_group=16)
    assert get_soc() is None


def test_with_no_chip_only_a_one_chip_operator_runs(rng):
    with pytest.raises(SocNotChosenError, match="set_soc"):
        phase_one(example("int8-static", rng))
    with soc(accumulator="fp32"):
        target = chips.current_target(only=chips.ASCEND_950)
    assert (target.soc, target.options.accumulator) == ("Ascend950", "fp32")
    assert pickle.loads(pickle.dumps(target)) is target
    with soc("A3"), pytest.raises(AclnnError, match="361001"):
        chips.current_target(only=chips.ASCEND_950)


def test_a_block_beats_the_process_which_beats_the_environment(monkeypatch):
    monkeypatch.setenv("QUANTEMU_SOC", "a3")
    assert chips.current_target().chip is chips.ASCEND_910B
    set_soc("A2", scale_order="sequential")
    with soc("Ascend950"):
        assert (get_soc(), get_options()) == ("Ascend950", chips.Options())
    with soc(accumulator="fp32"):
        assert (get_soc(), get_options()[:2]) == ("Ascend910B", ("fp32", "sequential"))
    assert get_options().accumulator == "truncating"


def test_a_bad_environment_variable_is_named(monkeypatch):
    monkeypatch.setenv("QUANTEMU_SOC", "H100")
    with pytest.raises(ValueError, match="QUANTEMU_SOC"):
        get_soc()


def test_a_block_belongs_to_its_thread_or_task():
    async def chosen(name):
        with soc(name):
            await asyncio.sleep(0)
            return get_soc()

    async def both():
        return await asyncio.gather(chosen("A2"), chosen("A5"))

    assert asyncio.run(both()) == ["Ascend910B", "Ascend950"]
    set_soc("A3")
    with ThreadPoolExecutor(1) as pool:
        pool.submit(get_soc).result()
        with soc("A5"):
            assert pool.submit(get_soc).result() == "Ascend910_93"


def test_defaults_come_first():
    assert chips.Options()._asdict() == {name: values[0] for name, values in chips.OPTIONS.items()}
