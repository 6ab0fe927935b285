"""The ratios that are tracked, with the project's targets. A title is a row's key in saved baselines, so it stays."""

from collections.abc import Callable, Mapping
from functools import cache, partial
from typing import NamedTuple

import torch

import quantemu

from . import conversions, experts, model, peers, shared_cores, stand_in, workloads
from .workloads import LAYOUTS, SIZE, THREADS, Work

PEER_LAYOUTS = ("plain", "transposed")
FLOAT_LAYOUTS = ("transposed", "NZ")
NZ_LAYOUTS = LAYOUTS[1:]
EVEN_EXPERTS = (8,) * 8
UNEVEN_EXPERTS = (0, 3, 230, 1, 12, 0, 2, 8)
FP4 = "float4_e2m1fn"


class Side(NamedTuple):
    """One side of a ratio. Each of its makers is timed, and the fastest counts."""

    name: str
    makers: Mapping[str, Callable[..., Work]]  # by label: the layout, or the peer's library
    is_peer: bool = False
    threads: int = THREADS
    untimed: Mapping[str, int] = {}  # the makers' options for a smaller problem, when nothing is timed
    in_process: bool = True
    needs_model: bool = False

    @property
    def is_checked(self):
        return self.in_process and not self.is_peer


class Row(NamedTuple):
    key: str  # `-k KEY` picks both sides
    title: str
    ours: Side
    peer: Side
    must: float | None = None
    aim: float | None = None
    peer_may_use_amx: bool = False


def ours(name, layouts, make, *arguments, **options):
    return Side(name, {layout: partial(make, *arguments, layout=layout, **options) for layout in layouts})


def single(name, label, make, *arguments, **fields):
    return Side(name, {label: partial(make, *arguments)}, **fields)


def int8_peer(name, m, weight_types, of_layer=False):
    makers = {f"onnxruntime u8 x {each}": partial(peers.onnxruntime_matmul, m, each, of_layer) for each in weight_types}
    if "u8" in weight_types:
        makers |= {f"torch._int_mm {each}": partial(peers.torch_int_mm, m, each, of_layer) for each in PEER_LAYOUTS}
    return Side(name, makers, is_peer=True)


def float32_peer(name, m, *sizes):
    makers = {f"NumPy float32 {each}": partial(peers.numpy_matmul, m, each, *sizes) for each in PEER_LAYOUTS}
    return Side(name, makers, is_peer=True)


@cache
def layer(scheme, m):
    layouts = {"INT8": LAYOUTS, "A8W4": ("plain", "NZ")}.get(scheme, FLOAT_LAYOUTS)
    return ours(f"our {scheme} layer M={m}", layouts, workloads.layer, scheme, m)


def layer_rows():
    many_rows = (1.2, 2) if quantemu.get_isa() == "avx2" else (0.95, 1.1)  # with VNNI the peer is near the peak
    for m, targets in {1000: many_rows, 16: (1, 1.5), 1: (1, 1.5)}.items():
        peer = int8_peer(f"INT8 layer peer M={m}", m, ("u8", "s8"), of_layer=True)
        yield Row("layer_int8", f"INT8 layer M={m}", layer("INT8", m), peer, *targets, peer_may_use_amx=True)
    yield Row("layer_a8w4", "A8W4 layer M=1", layer("A8W4", 1), layer("INT8", 1), 0.5, 1.5)
    for m, targets in {1: (0.8, 2), 8: (1.5, 3), 250: (0.7, 1)}.items():
        peer = float32_peer(f"float32 layer M={m}", m, workloads.K, workloads.N)
        for scheme in ("FP8", "HiFloat8", "MXFP8", "MXFP4"):
            side, own_targets = layer(scheme, m), () if scheme == "MXFP4" else targets
            yield Row(f"layer_{scheme.lower()}", f"{scheme} layer M={m}", side, peer, *own_targets)


def stand_in_rows():
    for scheme, layout in stand_in.LAYOUTS.items():
        for m in (1, 16, 1000) if scheme == "INT8" else (1, 8, 250):
            title = f"Stand-in, {scheme} M={m}"
            side = single(title, layout, stand_in.layer, scheme, m)
            yield Row("stand_in", title, side, layer(scheme, m), 1 / 1.5, 1)


def expert_rows():
    for scheme in experts.WEIGHT_SCHEMES:
        for tokens in (1, 64, 1024):
            title, layout = (
                f"Expert MLP, {scheme}, {tokens} token{'s' * (tokens > 1)}",
                "transposed" if scheme == "MXFP8" else "NZ",
            )
            smaller = {"count": 8, "tokens": min(tokens, 16)}
            side = single(title, layout, partial(experts.emulated, scheme, tokens=tokens), untimed=smaller)
            in_torch = partial(experts.in_torch, tokens=tokens)
            peer = single(f"float32 MLP {tokens}", "torch float32", in_torch, is_peer=True, untimed=smaller)
            targets = {"W8A8": (2, 4), "MXFP8": (1, 2)}.get(scheme, ()) if tokens == 64 else ()
            yield Row("expert_mlp", title, side, peer, *targets)


def gelu_rows():
    side = ours("one expert", NZ_LAYOUTS, workloads.grouped, (256,), SIZE)
    yield Row("grouped_one", "Grouped, one expert, M=256", side, FLOAT32_256, 0.1)
    scripts = {
        f"{t} script": partial(peers.torch_grouped, EVEN_EXPERTS, 2048, t) for t in (torch.float32, torch.bfloat16)
    }
    side, peer = (
        ours("8 experts", NZ_LAYOUTS, workloads.grouped, EVEN_EXPERTS, 2048),
        Side("torch experts", scripts, True),
    )
    yield Row("grouped_eight", "Grouped, 8 experts of 2048 x 2048, M=64", side, peer, 20, 40, peer_may_use_amx=True)


def conversion_rows():
    smaller = {"untimed": {"rows": 256}}
    for name, (_, _, width) in conversions.CONVERSIONS.items():
        peer = single(f"copy of {width}-byte elements", "NumPy copy", conversions.copy, width, is_peer=True, **smaller)
        for transposed in (False,) if name == "from_nz" else (False, True):
            title = name + ", transposed" * transposed
            side = single(title, PEER_LAYOUTS[transposed], conversions.convert, name, transposed, **smaller)
            yield Row("conversion", title, side, peer, 0.5, 1)
    side = single("MX quantize", "last axis", workloads.mx_quantize)
    yield Row("quantize", "MX quantize", side, single("to_mx", "torchao to_mx", peers.torchao_to_mx, is_peer=True), 8)
    peer = single("copy", "torch copy_", peers.torch_copy, is_peer=True)
    yield Row("quantize", "MX quantize, against a copy", side, peer, aim=1 / 3)


def small_rows():
    peer = single("small float32", "NumPy float32", peers.numpy_matmul, 16, "plain", 32, 16, is_peer=True)
    for interface, make, must, aim in [
        ("NumPy API", workloads.small_numpy_call, 1 / 10, 1 / 5),
        ("both phases", workloads.small_aclnn_call, 1 / 60, 1 / 20),
        ("stand-in", stand_in.small_call, 1 / 25, 1 / 10),
    ]:
        title = f"16 x 32 x 16, {interface}"
        yield Row("small", title, single(title, "plain", make), peer, must, aim)


def model_rows():
    for title, make, targets in [
        (f"SmolLM2 generates {model.NEW_TOKENS} tokens", model.generate, {"w8a8": 1.3, "mxfp8": 0.9, "mxfp4": 1}),
        (f"SmolLM2 reads {model.PROMPT_TOKENS} tokens", model.prefill, dict.fromkeys(model.CHIPS)),
    ]:
        peer = single(f"{title}, float32", "the float32 model", make, is_peer=True, needs_model=True)
        for scheme, must in targets.items():
            side = single(f"{title}, {scheme}", model.CHIPS[scheme], make, scheme, needs_model=True)
            yield Row("smollm2", side.name, side, peer, must, must and 2)


@cache
def square_int8(m):
    return ours(f"INT8 M={m}", LAYOUTS, workloads.int8, m)


FLOAT32_256 = float32_peer("float32 M=256", 256)
MXFP8_256 = ours("MXFP8", FLOAT_LAYOUTS, workloads.mx_matmul, 256)


def square_rows():
    for key, m, must in [("int8_large", 1024, 0.9), ("int8_sixteen_rows", 16, 0.8), ("int8_one_row", 1, 0.8)]:
        side, peer = square_int8(m), int8_peer(f"INT8 peer M={m}", m, ["u8"])
        yield Row(key, side.name, side, peer, must, 1.2, peer_may_use_amx=True)
        yield Row(key, f"{side.name}, against u8 x s8", side, int8_peer(f"u8 x s8 M={m}", m, ["s8"]))
    yield Row("int8_medium", "INT8 M=256", square_int8(256), FLOAT32_256, 1)
    for key, side in {
        "a8w4": ours("A8W4", ["plain", "NZ"], workloads.a8w4, 256),
        "a8w4_groups": ours("A8W4 groups", ["plain"], workloads.a8w4, 256, groups=True),
        "a4w4": ours("A4W4", LAYOUTS, workloads.a4w4, 256),
        "a4w4_groups": single("A4W4 groups", "transposed", workloads.a4w4_groups, 256),
        "per_block": single("Per block", "transposed", workloads.per_block, 256),
    }.items():
        yield Row(key, f"{side.name} M=256", side, square_int8(256), 0.5, 1)
    mx = workloads.mx_matmul
    for key, side, *targets in [
        ("truncating_e4m3", MXFP8_256, 0.2, 0.4),
        ("truncating_e5m2", ours("MXFP8 E5M2", ["transposed"], mx, 256, dtype="float8_e5m2")),
        ("truncating_outliers", ours("MXFP8 outliers", ["transposed"], mx, 256, outliers=True)),
        ("truncating_fp4", ours("MXFP4", ["transposed"], mx, 256, dtype=FP4)),
        ("fp32_e4m3", ours("MXFP8 fp32", FLOAT_LAYOUTS, mx, 256, accumulator="fp32"), 0.8, 1),
        ("fp32_fp4", ours("MXFP4 fp32", FLOAT_LAYOUTS, mx, 256, accumulator="fp32", dtype=FP4), 0.8, 1),
    ]:
        yield Row(key, f"{side.name} M=256", side, FLOAT32_256, *targets)


def scaling_rows():
    for side, must, aim in [
        (square_int8(1024), 1.7, None),
        (MXFP8_256, 1.7, None),
        (square_int8(1), None, 1.7),
        (ours("MXFP8 M=1", ["transposed"], workloads.mx_matmul, 1), None, 1.7),
        (ours("uneven experts", ["NZ"], workloads.grouped, UNEVEN_EXPERTS, 2048), None, 1.7),
    ]:
        alone = side._replace(name=f"{side.name}, one thread", threads=1)
        yield Row("scaling", f"Two threads over one: {side.name}", side, alone, must, aim)
    fields = {"in_process": False, "untimed": {"calls": 10}}
    side = single("two threads each", "16 x 1024 x 1024", shared_cores.two_processes, 2, **fields)
    alone = single("one thread each", "16 x 1024 x 1024", shared_cores.two_processes, 1, **fields)
    yield Row("shared_cores", "Two processes on two cores", side, alone, 1 / 1.4)
    for name, make in {"INT8": workloads.int8, "MXFP8": workloads.mx_matmul}.items():
        base = {"m": 256, "k": 1024, "n": 1024}
        peer = ours(f"{name} 256 x 1024 x 1024", ["transposed"], make, **base)
        for axis, size in base.items():
            title = f"Rate at ten times {axis.upper()}: {name}"
            yield Row("growth", title, ours(title, ["transposed"], make, **base | {axis: 10 * size}), peer, 0.8)


SECTIONS = {
    "Linear layers": list(layer_rows()),
    "The torch_npu stand-in": list(stand_in_rows()),
    "Experts": [*expert_rows(), *gelu_rows()],
    "Quantizers and conversions": list(conversion_rows()),
    "Small calls": list(small_rows()),
    "A whole model": list(model_rows()),
    "Other modes": list(square_rows()),
    "Threads and sizes": list(scaling_rows()),
}
ROWS = [row for rows in SECTIONS.values() for row in rows]
# Each side is timed near its first row, so that the machine changes little between it and the other side.
_SIDES = {side.name: side for row in ROWS for side in (row.peer, row.ours)}
MEASUREMENTS = [(side, label) for side in _SIDES.values() for label in side.makers]
