"""The operators' `torch.ops.npu` forms."""

from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType

import torch

_DYNAMIC_QUANT = (
    "(Tensor input, *, Tensor? smooth_scales=None, Tensor? group_index=None, int? dst_type=None, "
    'str quant_mode="pertoken", float dst_type_max=0.0)'
)
SCHEMAS = {
    "npu_quant_matmul": (
        "(Tensor x1, Tensor x2, Tensor scale, *, Tensor? offset=None, Tensor? pertoken_scale=None, Tensor? bias=None, "
        "int? output_dtype=None, int? x1_dtype=None, int? x2_dtype=None, int? pertoken_scale_dtype=None, "
        "int? scale_dtype=None, int[]? group_sizes=None, Tensor? y_scale=None) -> Tensor"
    ),
    "npu_trans_quant_param": "(Tensor scale, Tensor? offset=None, int? round_mode=0) -> Tensor",
    "npu_convert_weight_to_int4pack": "(Tensor weight, int inner_k_tiles=0) -> Tensor",
    "npu_format_cast": "(Tensor input, int acl_format, int? customize_dtype=None, int? input_dtype=None) -> Tensor",
    "get_npu_format": "(Tensor input) -> int",
    "npu_dynamic_quant": f"{_DYNAMIC_QUANT} -> (Tensor, Tensor)",
    "npu_dynamic_quant_asymmetric": f"{_DYNAMIC_QUANT} -> (Tensor, Tensor, Tensor)",
    "npu_dynamic_mx_quant": (
        '(Tensor input, *, int axis=-1, str round_mode="rint", int dst_type=296, int block_size=32, int? scale_alg=0, '
        "float dst_type_max=0.0, float max_low_bound=0.0) -> (Tensor, Tensor)"
    ),
    "npu_dynamic_block_quant": (
        '(Tensor x, *, float min_scale=0.0, str round_mode="rint", int dst_type=1, int row_block_size=1, '
        "int col_block_size=128, float dst_type_max=0.0) -> (Tensor, Tensor)"
    ),
    "npu_quantize": (
        "(Tensor self, Tensor scales, Tensor? zero_points, int dtype, int axis=1, bool div_mode=True) -> Tensor"
    ),
}


@contextmanager
def registered_operators(stand_in: ModuleType) -> Iterator[None]:
    """Define the operators for a while. Those that a real torch_npu has defined can't be replaced, and are left."""
    library = torch.library.Library("npu", "FRAGMENT")
    try:
        for name, schema in SCHEMAS.items():
            if not hasattr(torch.ops.npu, name):
                library.define(name + schema)
                library.impl(name, getattr(stand_in, name), "CompositeExplicitAutograd")
        yield
    finally:
        library._destroy()
