"""Run quantemu's probes on an Ascend device: `python run_on_device.py`.

It needs torch and torch_npu, and cann_ops_transformer for the GELU operator, but not quantemu. It reads
probes.json beside it and writes results/. Bring the folder back and run `quantemu probe --check` on it.
"""

import argparse
import importlib
import json
import sys
from pathlib import Path
from typing import Any

import torch

torch_npu: Any = importlib.import_module("torch_npu")

FOLDER = Path(__file__).resolve().parent
FRACTAL_NZ = 29
# PyTorch lacks these types. They travel as uint8, with a torch_npu constant that says what the bytes are.
LABELS = {"hifloat8": "hifloat8", "float8_e8m0fnu": "float8_e8m0fnu", "float4_e2m1fn": "float4_e2m1fn_x2"}


def load(entry: dict[str, Any], device: str) -> torch.Tensor:
    dtype, shape = entry["dtype"], list(entry["shape"])
    data = torch.frombuffer(bytearray((FOLDER / entry["file"]).read_bytes()), dtype=torch.uint8)
    if dtype == "float4_e2m1fn":
        shape[-1] //= 2
    if entry["nz"]:  # the file is in NZ order already, but only npu_format_cast can label a tensor so
        data = data.reshape(shape[-1] // 32, shape[-2], 32).transpose(0, 1).contiguous()
    if dtype not in LABELS:
        data = data.view(getattr(torch, dtype.replace("uint64", "int64")))
    tensor = data.reshape(shape).to(device)
    return torch_npu.npu_format_cast(tensor, FRACTAL_NZ) if entry["nz"] else tensor


def labels(probe: dict[str, Any], keywords: dict[str, str]) -> dict[str, int]:
    dtypes = {keywords[name]: entry["dtype"] for name, entry in probe["inputs"].items() if name in keywords}
    return {keyword: getattr(torch_npu, LABELS[dtype]) for keyword, dtype in dtypes.items() if dtype in LABELS}


def matmul(probe: dict[str, Any], tensors: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    keywords = {"x1": "x1_dtype", "x2": "x2_dtype", "x1Scale": "pertoken_scale_dtype", "x2Scale": "scale_dtype"}
    extra: dict[str, Any] = labels(probe, keywords)
    if "scale_dtype" in extra:
        extra["group_sizes"] = [1, 1, 32]
    out = torch_npu.npu_quant_matmul(
        tensors["x1"],
        tensors["x2"],
        tensors["x2Scale"],
        pertoken_scale=tensors.get("x1Scale"),
        bias=tensors.get("bias"),
        output_dtype=getattr(torch, probe["output_dtype"]),
        **extra,
    )
    return {"out": out}


def grouped(probe: dict[str, Any], tensors: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    y, y_scale = importlib.import_module("cann_ops_transformer").grouped_matmul_activation_quant(
        tensors["x"],
        tensors["groupList"],
        [tensors["weight"]],
        [tensors["weightScale"]],
        "gelu_tanh",
        x_scale=tensors["xScaleOptional"],
        quant_mode="mx",
        **labels(probe, {"weightScale": "weight_scale_dtype", "xScaleOptional": "x_scale_dtype"}),
    )
    return {"y": y, "yScale": y_scale}


def dynamic_quant(probe: dict[str, Any], tensors: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    y, scale = torch_npu.npu_dynamic_quant(
        tensors["x"], smooth_scales=tensors.get("smoothScalesOptional"), group_index=tensors.get("groupIndexOptional")
    )
    return {"yOut": y, "scaleOut": scale}


CALLS = {
    "aclnnQuantMatmulV5": matmul,
    "aclnnGroupedMatmulActivationQuantWeightNz": grouped,
    "aclnnDynamicQuantV2": dynamic_quant,
}


def describe(device: str) -> dict[str, str]:
    """Record what ran the probes. Releases of torch_npu differ in what they will tell."""
    queries = {
        "chip": lambda: torch_npu.npu.get_device_name(int(device.partition(":")[2] or 0)),
        "cann": lambda: torch_npu.utils.get_cann_version(),
        "torch": lambda: torch.__version__,
        "torch_npu": lambda: torch_npu.__version__,
    }
    facts = {"emulated_by": torch_npu.__name__} if torch_npu.__name__ != "torch_npu" else {}
    for name, query in queries.items():
        try:
            facts[name] = str(query())  # type: ignore[no-untyped-call]
        except Exception:
            facts[name] = "unknown"
    return facts


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="npu:0", help="a torch device; the default is %(default)s")
    parser.add_argument("--force", action="store_true", help="replace the results of an earlier run")
    arguments = parser.parse_args()
    results = FOLDER / "results"
    earlier = list(results.glob("*.bin"))
    if earlier and not arguments.force:
        parser.error(f"{results} holds an earlier run; move it away, or pass --force")
    for path in earlier:
        path.unlink()
    results.mkdir(exist_ok=True)
    errors = {}
    for probe in json.loads((FOLDER / "probes.json").read_text(encoding="utf-8-sig"))["probes"]:
        name, call = probe["question"], CALLS[probe["operator"]]
        try:
            tensors = {key: load(entry, arguments.device) for key, entry in probe["inputs"].items()}
            outputs = {key: tensor.contiguous().view(torch.uint8).cpu() for key, tensor in call(probe, tensors).items()}
        except Exception as error:  # one refusal must not cost the other answers
            errors[name] = f"{type(error).__name__}: {error}"
        else:
            for key, tensor in outputs.items():
                (results / f"{name}.{key}.bin").write_bytes(bytes(tensor.reshape(-1).tolist()))
        print(f"{name}: {errors.get(name, 'done')}")
    record = {"format": 1, "device": describe(arguments.device), "errors": errors}
    (results / "run.json").write_text(json.dumps(record, indent=2), encoding="utf-8")
    return 1 if errors else 0


if __name__ == "__main__":
    sys.exit(main())
