"""The text of the headers and of the library's entry points, made from `EXPORTS`."""

import os
from collections.abc import Mapping
from pathlib import Path

from quantemu.capi.exports import Export, RuntimeStatus
from quantemu.capi.library import EXPORTS
from quantemu.capi.runtime import MemcpyKind
from quantemu.errors import Status
from quantemu.formats import DType, Format

_HERE = Path(__file__).parent
_NOTICE = "// Written by `quantemu cann-home`.\n"
_WHY_NOT = "quantemu has no weight-only matmul, because the chip's 16-bit sums are known only roughly"

# CANN has these too. No operator here takes them, but a program may name them.
_MORE_DTYPES = {"STRING": 13, "COMPLEX64": 16, "COMPLEX128": 17, "UINT1": 30, "COMPLEX32": 33}
_MORE_DTYPES |= {"FLOAT6_E3M2": 38, "FLOAT6_E2M3": 39}
_MORE_FORMATS = {"FORMAT_HWCN": 16, "FORMAT_NDHWC": 27, "FRACTAL_Z_3D": 33, "FORMAT_NC": 35}
_POLICIES = [f"MEM_MALLOC_{pages}{p2p}" for p2p in ("", "_P2P") for pages in ("HUGE_FIRST", "HUGE_ONLY", "NORMAL_ONLY")]


def _enum(name: str, known: Mapping[str, int], more: Mapping[str, int]) -> str:
    members = {**known, **{f"ACL_{key}": value for key, value in more.items()}}
    lines = "".join(f"    {key} = {value:d},\n" for key, value in members.items())
    return f"typedef enum {name} {{\n{lines}}} {name};"


# What a header includes, and what it declares before its functions.
_FIXED: dict[str, tuple[list[str], list[str]]] = {
    "acl/acl_base.h": (
        ["stdbool.h", "stddef.h", "stdint.h"],
        [
            "typedef int aclError;\ntypedef uint16_t aclFloat16;",
            "typedef void* aclrtStream;\ntypedef void* aclrtContext;",
            "static const int ACL_ERROR_NONE = 0;",
            *(f"static const int {code.name} = {code:d};" for code in RuntimeStatus),
            _enum("aclDataType", DType.__members__, _MORE_DTYPES),
            _enum("aclFormat", Format.__members__, _MORE_FORMATS),
            "float aclFloat16ToFloat(aclFloat16 value);\naclFloat16 aclFloatToFloat16(float value);",
        ],
    ),
    "acl/acl_rt.h": (
        ["acl/acl_base.h"],
        [
            _enum("aclrtMemcpyKind", MemcpyKind.__members__, {}),
            _enum("aclrtMemMallocPolicy", {}, {name: number for number, name in enumerate(_POLICIES)}),
            _enum("aclrtRunMode", {}, {"DEVICE": 0, "HOST": 1}),
        ],
    ),
    "acl/acl.h": (["acl/acl_rt.h"], []),
    "aclnn/acl_meta.h": (
        ["stdlib.h", "acl/acl_base.h"],
        [
            *(f"typedef struct acl{name} acl{name};" for name in ("Tensor", "TensorList", "IntArray", "OpExecutor")),
            "typedef int32_t aclnnStatus;\nstatic const aclnnStatus OK = 0;",
        ],
    ),
    "aclnn/aclnn_base.h": (["aclnn/acl_meta.h"], []),
    "aclnn/opdev/op_errno.h": (["aclnn/aclnn_base.h"], [f"#define {code.name} {code:d}" for code in Status]),
    # Some programs include this one and never use it. One that does is told why it can't be built.
    "aclnnop/aclnn_weight_quant_batch_matmul_v2.h": (
        ["aclnn/aclnn_base.h"],
        [
            f'aclnnStatus aclnnWeightQuantBatchMatmulV2{phase}(const void*, ...) __attribute__((error("{_WHY_NOT}")));'
            for phase in ("GetWorkspaceSize", "")
        ],
    ),
}


def _header(name: str) -> str:
    includes, lines = _FIXED.get(name, (["aclnn/aclnn_base.h"], []))
    functions = [f"{export.declaration};" for export in EXPORTS.values() if export.header == name]
    head = "\n".join(f"#include <{include}>" for include in includes)
    body = "\n".join(lines + functions)
    opening, closing = (f"#ifdef __cplusplus\n{line}\n#endif" for line in ('extern "C" {', "}"))
    return f"{_NOTICE}#pragma once\n\n{head}\n\n{opening}\n\n{body}\n\n{closing}\n"


def _header_names() -> list[str]:
    return sorted({*_FIXED, *(export.header for export in EXPORTS.values())})


def headers() -> dict[str, str]:
    """Return each header's text, by its path under include/."""
    fp4 = (_HERE / "float4_e2m1.h").read_text("utf-8")
    return {name: _header(name) for name in _header_names()} | {"aclnn/opdev/float4_e2m1.h": _NOTICE + fp4}


def _entry_point(export: Export) -> str:
    codes = {"aclError": RuntimeStatus.ACL_ERROR_INTERNAL_ERROR, "aclnnStatus": Status.ACLNN_ERR_INNER}
    texts = {"aclGetRecentErrMsg": "failure", "aclrtGetSocName": '""'}
    on_failure = texts.get(export.name, f"{codes.get(export.result, 0):d}")
    names = [parameter.split()[-1] for parameter in export.parameters.split(",") if parameter]
    return (
        f"{export.declaration} {{\n"
        f'    static EntryPoint entry{{"{export.name}", "{export.declaration}"}};\n'
        f"    return forward<{export.result}>({', '.join(['entry', on_failure, *names])});\n"
        "}"
    )


def library_source(paths: Mapping[str, str | Path], user_site: bool) -> str:
    """Return the library as one C++ file. `paths` and `user_site` are the macros that shim.h asks for."""
    escaped = {name: "".join(f"\\{byte:03o}" for byte in os.fsencode(path)) for name, path in paths.items()}
    return "\n".join(
        [
            *(f'#define {name} "{text}"' for name, text in escaped.items()),
            f"#define USER_SITE {user_site:d}",
            (_HERE / "shim.h").read_text("utf-8"),
            *(f"#include <{name}>" for name in _header_names()),
            *map(_entry_point, EXPORTS.values()),
        ]
    )
