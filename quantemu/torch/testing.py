"""torch_npu.testing, with its modules testcase and common_utils: what op-plugin's own tests import."""
# ruff: noqa: PT009

import random
import sys
import unittest
from collections.abc import Callable, Sequence
from functools import wraps
from typing import Any

import numpy as np
import torch

from quantemu.chips import current_target
from quantemu.torch.preparation import npu_format_cast

testcase = common_utils = sys.modules[__name__]
run_tests = unittest.main


def get_npu_device() -> str:
    return "npu:0"


def create_common_tensor(
    item: Sequence[Any], minValue: float, maxValue: float, device: object = None
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return a random CPU tensor and its copy on the device. `item` is a NumPy dtype, a format or -1, and a shape."""
    dtype, acl_format, shape = item
    on_cpu = torch.from_numpy(np.random.uniform(minValue, maxValue, shape).astype(dtype))
    moved = on_cpu.to("npu")
    return on_cpu, moved if acl_format == -1 else npu_format_cast(moved, acl_format)


def SupportedDevices(supported_devices: Sequence[str]) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Skip a test unless the chosen SoC is one of these."""

    def decorate(test: Callable[..., None]) -> Callable[..., None]:
        @wraps(test)
        def guarded(*args: Any, **kwargs: Any) -> None:
            if (name := current_target().soc) not in supported_devices:
                raise unittest.SkipTest(f"needs {' or '.join(supported_devices)}, and the chosen SoC is {name}")
            test(*args, **kwargs)

        return guarded

    return decorate


class TestCase(unittest.TestCase):
    precision = 1e-5

    def setUp(self) -> None:
        torch.manual_seed(666)
        random.seed(666)

    def assertEqual(self, first: Any, second: Any, prec: Any = None, message: Any = None, **kwargs: Any) -> None:  # type: ignore[override]
        """Compare numbers, tensors and arrays to within `prec`, whatever their dtypes, and anything else exactly."""
        if isinstance(prec, str):
            prec, message = None, prec
        message = kwargs.get("msg", message)
        if isinstance(first, list | tuple) and isinstance(second, list | tuple) and len(first) == len(second):
            for pair in zip(first, second, strict=True):
                self.assertEqual(*pair, prec, message)
        elif any(isinstance(value, torch.Tensor | np.ndarray | float) for value in (first, second)):
            left, right = (torch.as_tensor(value, dtype=torch.float64) for value in (first, second))
            limit = self.precision if prec is None else prec
            torch.testing.assert_close(left, right, rtol=0, atol=limit, equal_nan=True, msg=message)
        else:
            super().assertEqual(first, second, message)

    def assertRtolEqual(
        self,
        x: Any,
        y: Any,
        prec: float = 1e-4,
        prec16: float = 1e-3,
        auto_trans_dtype: bool = False,
        message: str | None = None,
    ) -> None:
        """The vendor's verdict: at most a share `prec` of the elements differ by more than `prec`.

        That must hold of the absolute differences or of the relative ones. 16-bit floats use `prec16`, and in bfloat16
        every element must be close.
        """
        if isinstance(x, Sequence) and isinstance(y, Sequence):
            for pair in zip(x, y, strict=True):
                self.assertRtolEqual(*pair, prec, prec16, auto_trans_dtype, message)
            return
        x, y = (v.detach() if isinstance(v, torch.Tensor) else torch.tensor(np.array(v)) for v in (x, y))
        x = x.to(y.dtype) if auto_trans_dtype else x
        super().assertEqual((x.dtype, x.shape), (y.dtype, y.shape), message)
        if x.dtype is torch.bfloat16:
            torch.testing.assert_close(x, y, rtol=prec16, atol=prec16, msg=message)
            return
        limit = prec16 if x.dtype is torch.float16 else 0 if x.dtype is torch.bool else prec
        x, y = x.double(), y.double()
        self.assertTrue(torch.equal(x.isnan(), y.isnan()), message or "NaNs are in different places")
        gaps = (x - y).abs()
        absolute, relative = gaps > limit, (gaps > limit * torch.maximum(x.abs(), y.abs())) | gaps.isinf()
        wrong = int(min(absolute.sum(), relative.sum()))
        self.assertLessEqual(wrong, limit * x.numel(), message or f"too many elements differ by more than {limit}")
