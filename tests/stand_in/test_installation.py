import importlib.util
import os
import pickle
import re
import subprocess
import sys
import textwrap
from pathlib import Path
from unittest.mock import MagicMock

import pytest
from support.stand_in import A2, A5, NZ, assert_same, gaussian, integers, npu, refused, scales, torch

import quantemu

pytestmark = pytest.mark.skipif(importlib.util.find_spec("torch_npu") is not None, reason="torch_npu is installed")


def run_python(folder, *arguments):
    environment = os.environ | {"QUANTEMU_SOC": A2, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    done = subprocess.run([sys.executable, *arguments], cwd=folder, env=environment, capture_output=True, text=True)
    return done.returncode, done.stdout + done.stderr


def run_script(folder, script):
    code, output = run_python(folder, "-c", textwrap.dedent(script))
    assert code == 0, output


def run_pytest(folder, tests, *options):
    (folder / "test_user.py").write_text(textwrap.dedent(tests))
    return run_python(folder, "-m", "pytest", "-q", "-p", "quantemu_pytest", *options)[1]


@pytest.fixture
def real_package(tmp_path):
    (tmp_path / "torch_npu").mkdir()
    (tmp_path / "torch_npu" / "__init__.py").write_text("REAL = True")
    (tmp_path / "torch_npu" / "utils.py").touch()
    yield tmp_path
    for name in ("torch_npu", "torch_npu.utils"):
        sys.modules.pop(name, None)


def assert_not_installed():
    assert importlib.util.find_spec("torch_npu") is importlib.util.find_spec("cann_ops_transformer") is None
    assert not hasattr(torch.ops.npu, "npu_quant_matmul")
    assert not hasattr(torch.Tensor, "npu")


def test_install_and_undo():
    assert_not_installed()
    for _ in range(2):
        with npu.installed():
            with npu.installed():
                assert npu.install() is npu
            import torch_npu
            from cann_ops_transformer import grouped_matmul_activation_quant

            assert torch_npu is npu
            assert grouped_matmul_activation_quant is npu.grouped_matmul_activation_quant
        assert_not_installed()
        npu.uninstall()


@pytest.mark.parametrize("package", ["torch_npu", "cann_ops_transformer"])
def test_a_function_that_we_lack_is_named(package):
    with npu.installed():
        module = importlib.import_module(package)
        assert not hasattr(module, "npu_rms_norm")
        with pytest.raises(AttributeError, match=f"{package}.npu_rms_norm is not emulated"):
            module.npu_rms_norm()
        with pytest.raises(ImportError, match="npu_rms_norm"):
            exec(f"from {package} import npu_rms_norm")
        with pytest.raises(ModuleNotFoundError, match=f"{package}.optim"):
            importlib.import_module(f"{package}.optim")


@pytest.mark.parametrize("imported", [False, True])
def test_a_real_package_is_hidden_only_by_force(real_package, monkeypatch, imported):
    monkeypatch.syspath_prepend(real_package)
    utils = importlib.import_module("torch_npu.utils") if imported else None
    with pytest.raises(RuntimeError, match=r"torch_npu already exists.*force=True"):
        npu.install()
    assert "cann_ops_transformer" not in sys.modules
    with npu.installed(force=True):
        assert importlib.import_module("torch_npu") is npu
        assert "torch_npu.utils" not in sys.modules
    assert importlib.import_module("torch_npu").REAL
    assert sys.modules.get("torch_npu.utils") is utils


def test_a_mock_is_hidden_only_by_force(monkeypatch):
    mock = MagicMock()
    monkeypatch.setitem(sys.modules, "torch_npu", mock)
    with pytest.raises(RuntimeError, match="MagicMock"):
        npu.install()
    with npu.installed(force=True):
        assert sys.modules["torch_npu"] is npu
    assert sys.modules["torch_npu"] is mock


def test_torch_ops_have_the_vendors_schemas():
    with npu.installed():
        assert str(torch.ops.npu.npu_dynamic_quant.default._schema) == (
            "npu::npu_dynamic_quant(Tensor input, *, Tensor? smooth_scales=None, Tensor? group_index=None, "
            'int? dst_type=None, str quant_mode="pertoken", float dst_type_max=0.) -> (Tensor, Tensor)'
        )


def test_torch_ops_give_the_same_bits(rng):
    x, weight, scale = gaussian(rng, (4, 64), torch.bfloat16), integers(rng, (16, 64)), scales(rng, 16)

    def layer(ops):
        prepared = ops.npu_format_cast(weight, NZ).t()
        assert ops.get_npu_format(prepared) == NZ
        y, token_scale = ops.npu_dynamic_quant(x)
        return ops.npu_quant_matmul(y, prepared, scale, pertoken_scale=token_scale, output_dtype=torch.bfloat16)

    with npu.installed(), quantemu.soc(A5):
        assert_same(layer(torch.ops.npu), layer(npu))
        for dtype in (npu.float4_e2m1fn_x2, torch.float8_e4m3fn, torch.float8_e5m2):
            assert_same(
                torch.ops.npu.npu_dynamic_mx_quant(x, dst_type=dtype)[0], npu.npu_dynamic_mx_quant(x, dst_type=dtype)[0]
            )
        with refused("npu_dynamic_quant"):
            torch.ops.npu.npu_dynamic_quant(weight)


def test_a_function_that_we_leave_out_says_why():
    with pytest.raises(AttributeError, match="16-bit sums is not public"):
        npu.npu_weight_quant_batchmatmul()
    with npu.installed(), refused("choose the experts in torch", 361001):
        torch.ops._C_ascend.moe_gating_top_k(torch.ones(2, 4), 2)


def test_a_refusal_crosses_processes():
    error = pickle.loads(pickle.dumps(npu.NpuError("why", quantemu.Status.ACLNN_ERR_PARAM_INVALID)))
    assert str(error) == "why (error code is 161002, ACLNN_ERR_PARAM_INVALID)"


@pytest.mark.slow
def test_transformers_and_accelerate_keep_to_the_cpu(tmp_path):
    if not all(map(importlib.util.find_spec, ["transformers", "accelerate"])):
        pytest.skip("needs transformers and accelerate")
    script = """
        import quantemu.torch
        quantemu.torch.install()
        import accelerate, torch, transformers
        assert not transformers.utils.is_torch_npu_available(check_device=True)
        config = transformers.GPT2Config(n_layer=1, n_embd=8, n_head=1, vocab_size=16)
        transformers.GPT2LMHeadModel(config).to("npu").save_pretrained("model")
        model = transformers.GPT2LMHeadModel.from_pretrained("model", device_map="auto")
        tokens, accelerator = torch.tensor([[1, 2]], device="npu"), accelerate.Accelerator()
        model, optimizer = accelerator.prepare(model, torch.optim.Adam(model.parameters()))
        accelerator.backward(model(tokens, labels=tokens).loss)
        optimizer.step()
        assert model.generate(tokens, min_new_tokens=2, max_new_tokens=2).shape == (1, 4)
    """
    run_script(tmp_path, script)


def test_a_gpu_stays_the_accelerator(tmp_path):
    script = """
        import torch, quantemu.torch
        before = torch.accelerator.current_accelerator()
        torch.accelerator.is_available = lambda: True
        with quantemu.torch.installed() as torch_npu:
            import torch.npu
            host, device = torch.ones(32, 32), torch.device("npu:0")
            made = [torch.ones(2, device="npu"), torch.tensor([1], device=device), torch.as_tensor(host, device="npu")]
            made += [host.to(device), torch.nn.Linear(2, 2).to("npu").weight, torch.nn.Linear(2, 2).to(device).weight]
            assert all(tensor.is_npu for tensor in made) and not host.is_npu
            weight = torch_npu.npu_format_cast(host.char(), 29)
            assert weight.npu() is weight.to(device) is weight
        assert torch.accelerator.current_accelerator() == before
        assert not (hasattr(torch, "npu") or torch._C._len_torch_function_stack())
    """
    run_script(tmp_path, script)


USER_TESTS = """
    import importlib.util, sys

    def test_nothing_heavy_is_imported_unasked():
        assert not {"numpy", "torch", "quantemu", "torch_npu"} & set(sys.modules)

    def test_with_the_fixture(quantemu_torch_npu):
        import torch, torch_npu
        assert torch_npu is quantemu_torch_npu
        assert torch_npu.npu_dynamic_quant(torch.tensor([[8, 3.0]]).half())[0].tolist() == [[127, 48]]

    def test_afterwards():
        assert "torch_npu" not in sys.modules
"""


def test_the_fixture(tmp_path):
    assert "3 passed" in run_pytest(tmp_path, USER_TESTS)


@pytest.mark.slow
def test_the_fixture_hides_a_real_package_only_by_force(real_package):
    output = run_pytest(real_package, USER_TESTS)
    assert "2 passed, 1 error" in output
    assert "--quantemu-force" in output
    assert "3 passed" in run_pytest(real_package, USER_TESTS, "--quantemu-force")


@pytest.mark.slow
def test_the_examples_in_the_docs_run(tmp_path):
    docs = Path(__file__).parents[2] / "docs"
    pages = "".join((docs / f"{name}.md").read_text(encoding="utf-8") for name in ("torch", "routing", "frameworks"))
    assert "2 passed" in run_pytest(tmp_path, "\n".join(re.findall(r"```python\n(.*?)```", pages, re.DOTALL)))
