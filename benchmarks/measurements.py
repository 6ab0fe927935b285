"""Everything that is timed, under the names that the targets use. K = N = 4096 unless said."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch

from . import peers, workloads
from .targets import THREADS, on_one_thread
from .workloads import LAYOUTS, SIZE, Work

EVEN_EXPERTS = (8,) * 8
UNEVEN_EXPERTS = (0, 3, 230, 1, 12, 0, 2, 8)
NZ_LAYOUTS = LAYOUTS[1:]
PEER_LAYOUTS = ("plain", "transposed")
MX_LAYOUTS = ("transposed", "NZ")


class Measurement(NamedTuple):
    name: str
    label: str  # the library and layout
    make: Callable[[], Work]
    is_peer: bool = False
    threads: int = THREADS


def _ours(name, layouts, make, *arguments, one_thread_too=False, **options):
    for layout in layouts:
        measurement = Measurement(name, layout, partial(make, *arguments, layout=layout, **options))
        yield measurement
        if one_thread_too:
            yield measurement._replace(name=on_one_thread(name), threads=1)


def _peer(name, label, make, *arguments):
    return Measurement(name, label, partial(make, *arguments), is_peer=True)


def _measurements():
    """The sides of a ratio stand close together, so that the machine changes little between them."""
    for m in (1024, 16, 1):
        yield from _ours(f"INT8 M={m}", LAYOUTS, workloads.int8, m, one_thread_too=m != 16)
        for layout in PEER_LAYOUTS:
            yield _peer(f"INT8 peer M={m}", f"torch._int_mm {layout}", peers.torch_int_mm, m, layout)
        yield _peer(f"INT8 peer M={m}", "onnxruntime u8 x u8", peers.onnxruntime_matmul, m, "u8")
        yield _peer(f"u8 x s8 M={m}", "onnxruntime u8 x s8", peers.onnxruntime_matmul, m, "s8")

    yield from _ours("A8W4", ["plain", "NZ"], workloads.a8w4, 256)
    yield from _ours("A8W4 groups", ["plain"], workloads.a8w4, 256, groups=True)
    yield from _ours("A4W4", LAYOUTS, workloads.a4w4, 256)
    yield Measurement("A4W4 groups", "transposed", partial(workloads.a4w4_groups, 256))
    yield Measurement("Per block", "transposed", partial(workloads.per_block, 256))
    yield from _ours("INT8 M=256", LAYOUTS, workloads.int8, 256)

    for layout in PEER_LAYOUTS:
        yield _peer("float32 M=256", f"NumPy float32 {layout}", peers.numpy_matmul, 256, layout)
    mx, fp4 = workloads.mx_matmul, "float4_e2m1fn"
    yield from _ours("MXFP8 fp32", MX_LAYOUTS, mx, 256, accumulator="fp32")
    yield from _ours("MXFP4 fp32", MX_LAYOUTS, mx, 256, accumulator="fp32", dtype=fp4)
    yield from _ours("MXFP8", MX_LAYOUTS, mx, 256, one_thread_too=True)
    yield from _ours("MXFP8 E5M2", ["transposed"], mx, 256, dtype="float8_e5m2")
    yield from _ours("MXFP8 outliers", ["transposed"], mx, 256, outliers=True)
    yield from _ours("MXFP4", ["transposed"], mx, 256, dtype=fp4)
    yield from _ours("MXFP8 M=1", ["transposed"], mx, 1, one_thread_too=True)

    yield from _ours("one expert", NZ_LAYOUTS, workloads.grouped, (256,), SIZE)
    yield from _ours("8 experts", NZ_LAYOUTS, workloads.grouped, EVEN_EXPERTS, 2048)
    for dtype in (torch.float32, torch.bfloat16):
        yield _peer("torch experts", f"{dtype} script", peers.torch_grouped, EVEN_EXPERTS, 2048, dtype)
    yield from _ours("uneven experts", ["NZ"], workloads.grouped, UNEVEN_EXPERTS, 2048, one_thread_too=True)

    yield Measurement("MX quantize", "last axis", workloads.mx_quantize)
    yield _peer("to_mx", "torchao to_mx", peers.torchao_to_mx)
    yield _peer("copy", "torch copy_", peers.torch_copy)

    yield Measurement("small call", "plain", workloads.small_call)
    yield _peer("small float32", "NumPy float32", peers.numpy_matmul, 16, "plain", 32, 16)

    for name, make in {"INT8": workloads.int8, "MXFP8": mx}.items():
        base = {"m": 256, "k": 1024, "n": 1024}
        shapes = {"base": base} | {f"10 {axis.upper()}": base | {axis: 10 * size} for axis, size in base.items()}
        for title, shape in shapes.items():
            label = " x ".join(map(str, shape.values()))
            yield Measurement(f"{name} {title}", label, partial(make, layout="transposed", **shape))


MEASUREMENTS = list(_measurements())
