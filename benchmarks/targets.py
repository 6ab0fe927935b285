"""The ratios that are tracked. Each is the best rate measured under one name over the best under another."""

from typing import NamedTuple

THREADS = 2


class Target(NamedTuple):
    key: str  # `-k KEY` picks both sides
    title: str
    ours: str
    peer: str
    must: float | None = None
    aim: float | None = None
    peer_may_use_amx: bool = False


def on_one_thread(name):
    return f"{name}, one thread"


def _against_int8_peers(key, m, must):
    ours = f"INT8 M={m}"
    yield Target(key, ours, ours, f"INT8 peer M={m}", must, 1.2, peer_may_use_amx=True)
    yield Target(key, f"{ours}, against u8 x s8", ours, f"u8 x s8 M={m}")


def _against_our_int8(key, name):
    return Target(key, f"{name} M=256", name, "INT8 M=256", 0.5, 1.0)


def _against_float32(key, name, must=None, aim=None):
    return Target(key, f"{name} M=256", name, "float32 M=256", must, aim)


def _thread_scaling(key, name, must=None, aim=None):
    return Target(f"scaling_{key}", f"Two threads over one: {name}", name, on_one_thread(name), must, aim)


TARGETS = [
    *_against_int8_peers("int8_large", 1024, 0.9),
    *_against_int8_peers("int8_sixteen_rows", 16, 0.8),
    *_against_int8_peers("int8_one_row", 1, 0.8),
    Target("int8_medium", "INT8 M=256", "INT8 M=256", "float32 M=256", 1.0),
    _against_our_int8("a8w4", "A8W4"),
    _against_our_int8("a8w4_groups", "A8W4 groups"),
    _against_our_int8("a4w4", "A4W4"),
    _against_our_int8("a4w4_groups", "A4W4 groups"),
    _against_our_int8("per_block", "Per block"),
    _against_float32("truncating_e4m3", "MXFP8", 0.2, 0.4),
    _against_float32("truncating_e5m2", "MXFP8 E5M2"),
    _against_float32("truncating_outliers", "MXFP8 outliers"),
    _against_float32("truncating_fp4", "MXFP4"),
    _against_float32("fp32_e4m3", "MXFP8 fp32", 0.8, 1.0),
    _against_float32("fp32_fp4", "MXFP4 fp32", 0.8, 1.0),
    Target("grouped_one", "Grouped, one expert, M=256", "one expert", "float32 M=256", 0.1),
    Target("grouped_eight", "Grouped, 8 experts of 2048 x 2048, M=64", "8 experts", "torch experts", 2, 5, True),
    Target("quantize", "MX quantize", "MX quantize", "to_mx", 8),
    Target("quantize", "MX quantize, against a copy", "MX quantize", "copy", aim=1 / 3),
    Target("small", "16 x 32 x 16, both phases", "small call", "small float32", 1 / 60, 1 / 20),
    _thread_scaling("int8", "INT8 M=1024", must=1.7),
    _thread_scaling("mx", "MXFP8", must=1.7),
    _thread_scaling("row_int8", "INT8 M=1", aim=1.7),
    _thread_scaling("row_mx", "MXFP8 M=1", aim=1.7),
    _thread_scaling("uneven", "uneven experts", aim=1.7),
    *(
        Target("growth", f"Rate at ten times {axis}: {name}", f"{name} 10 {axis}", f"{name} base", 0.8)
        for name in ("INT8", "MXFP8")
        for axis in "MKN"
    ),
]
