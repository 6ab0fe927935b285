"""Write files as the vendor's ops-test-kit and msprobe do."""

import csv
import json

from quantemu.cases import write_tensor
from quantemu.cases.case import by_parameter
from quantemu.io.dtypes import dtype_name

_TTK_DTYPES = {"float8_e8m0fnu": "float8_e8m0", "float4_e2m1fn": "float4_e2m1", "bfloat16": "bf16"}


def ttk_dtype(tensor):
    return _TTK_DTYPES.get(dtype_name(tensor.dtype), dtype_name(tensor.dtype))


def ttk_row(case, **cells):
    groups = {**by_parameter(case.signature, case.inputs), **{name: {name: t} for name, t in case.outputs.items()}}

    def column(describe):
        items = {name: tuple(map(describe, members.values())) for name, members in groups.items()}
        items |= {name: item[0] for name, item in items.items() if "LIST" not in case.signature.by_name[name].kind.name}
        return repr(tuple(items.get(name) for name in (*case.signature.inputs, *case.signature.outputs)))

    return {
        "testcase_name": case.name,
        "api_name": case.operator,
        "tensor_view_shapes": column(lambda tensor: tensor.shape),
        "tensor_dtypes": column(ttk_dtype),
        "tensor_formats": column(lambda tensor: "FRACTAL_NZ" if tensor.is_nz else "ND"),
        "tensor_storage_shapes": column(lambda tensor: tensor.buffer_shape),
        "tensor_view_strides": column(lambda tensor: tensor.desc.strides),
        "attributes": repr({name: getattr(value, "value", value) for name, value in case.attributes.items()}),
        **cells,
    }


def write_csv(path, rows):
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, dict.fromkeys(column for row in rows for column in row))
        writer.writeheader()
        writer.writerows(rows)
    return path


def write_ttk_data(folder, case, suffix=".bin"):
    folder.mkdir(parents=True)
    groups = by_parameter(case.signature, case.inputs)
    for position, name in enumerate(name for listed in case.signature.inputs for name in groups.get(listed, [listed])):
        if name in case.inputs:
            write_tensor(folder / f"input_{position}_{ttk_dtype(case.inputs[name])}{suffix}", case.inputs[name])
        else:
            (folder / f"input_{position}_none.bin").touch()
    for position, tensor in enumerate(case.run().values()):
        shape = f"__shape_{'x'.join(map(str, tensor.shape))}" if suffix == ".bin" else ""
        write_tensor(folder / f"golden_{position}_{ttk_dtype(tensor)}{shape}{suffix}", tensor)
    return folder


def write_msprobe_dump(folder, calls, function="torch_npu.npu_quant_matmul"):
    """Make each (args, kwargs) call of a function on the chosen chip, dump it, and return the outputs."""
    import torch

    from quantemu.cases.torch_calls import leaves
    from quantemu.torch.library import FUNCTIONS
    from quantemu.torch.nz_tags import nz_tag

    tensors = folder / "dump_tensor_data"
    tensors.mkdir(parents=True)

    def listed(value, name):
        if isinstance(value, list):
            return [listed(item, f"{name}.{index}") for index, item in enumerate(value)]
        if isinstance(value, torch.dtype):
            return {"type": "torch.dtype", "value": str(value)} if name.endswith((".dtype", ".output_dtype")) else {}
        if not isinstance(value, torch.Tensor):
            return value and {"type": type(value).__name__, "value": value}
        if nz_tag(value) is None:
            torch.save(value if "float8" in str(value.dtype) else value.contiguous(), tensors / f"{name}.pt")
        return {"type": "torch.Tensor", "dtype": str(value.dtype), "shape": value.shape, "data_name": f"{name}.pt"}

    data, outputs = {"Tensor.reshape.0.forward": {"input_args": [], "output": []}}, []
    for number, (args, kwargs) in enumerate(calls):
        name = f"{function.replace('torch_npu', 'NPU')}.{number}.forward"
        outputs.append(FUNCTIONS[function](*args, **kwargs))
        data[name] = {
            "input_args": [listed(value, f"{name}.input.{position}") for position, value in enumerate(args)],
            "input_kwargs": {key: listed(value, f"{name}.kwargs.{key}") for key, value in kwargs.items()},
            "output": listed(list(leaves(outputs[-1])), f"{name}.output"),
        }
    index = {"task": "tensor", "level": "L1", "dump_data_dir": "/on/another/machine", "data": data}
    (folder / "dump.json").write_text(json.dumps(index, indent=1))
    return outputs
