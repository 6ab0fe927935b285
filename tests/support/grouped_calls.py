"""Calls of the grouped operator whose sums are exact, so that their results don't depend on the accumulator."""

from dataclasses import dataclass

import numpy as np
from support.quantizer_formulas import cast, mx_quantize

import quantemu
from quantemu import aclnn
from quantemu.formats import E1M2, E2M1, E4M3, E8M0, ELEMENTS, INT64, DType, code_values
from quantemu.reference.activations import gelu

OPERATOR = "aclnnGroupedMatmulActivationQuantWeightNz"


def device_bytes(codes, dtype):
    flat = codes.view(np.uint8).ravel()
    return flat[0::2] | flat[1::2] << 4 if ELEMENTS[dtype].bits == 4 else flat.copy()


@dataclass
class Experts:
    """Logical inputs as uint8 codes."""

    x: np.ndarray
    weight: np.ndarray
    x_scale: np.ndarray
    weight_scale: np.ndarray
    counts: list
    x_dtype: DType
    weight_dtype: DType

    @classmethod
    def random(cls, counts, k=100, n=128, x_dtype=E4M3, weight_dtype=E4M3, spare_rows=0):
        rng = np.random.default_rng(k + n)
        m, experts, pairs = sum(counts) + spare_rows, len(counts), -(-k // 64)
        x = cast(rng.integers(-6, 7, (m, k)) / 4, x_dtype).view(np.uint8)
        weight = cast(rng.integers(-6, 7, (experts, k, n), np.int8) / 4, weight_dtype).view(np.uint8)
        x_scale = rng.integers(125, 128, (m, pairs, 2), np.uint8)
        weight_scale = rng.integers(125, 129, (experts, pairs, n, 2), np.uint8)
        return cls(x, weight, x_scale, weight_scale, list(counts), x_dtype, weight_dtype)

    @classmethod
    def with_sums(cls, sums):
        """Return an FP4 call of one row whose products are `sums`, then zeros. Each K block adds three bits."""
        sums = np.pad(np.asarray(sums, np.float64), (0, -len(sums) % 64))
        fraction, exponent = np.frexp(np.abs(sums))
        place = np.arange(8)[:, None]
        digits = (fraction * 2**24).astype(np.int64) >> (21 - 3 * place) & 7
        weight = np.zeros((1, 256, len(sums)), np.uint8)
        weight[0, ::32] = digits + 8 * (sums < 0)
        scales = np.clip(127 + exponent - 2 - 3 * place, 0, 254).astype(np.uint8)
        weight_scale = scales.reshape(1, 4, 2, -1).swapaxes(2, 3)
        x = np.full((1, 256), 4, np.uint8)  # 2.0
        return cls(x, weight, np.full((1, 4, 2), 127, np.uint8), weight_scale, [1], E2M1, E1M2)

    def expected(self, y_dtype=E4M3, scale_alg=0, dst_type_max=0.0, group=32):
        """Return the owned rows of y and yScale, as uint8."""
        k, n = self.weight.shape[1:]
        x_scale = 2.0 ** (self.x_scale.reshape(len(self.x), -1).repeat(32, 1)[:, :k] - 127.0)
        x = code_values(self.x_dtype)[self.x] * x_scale
        sums = []
        for row, expert in enumerate(np.repeat(np.arange(len(self.counts)), self.counts)):
            scale = 2.0 ** (self.weight_scale[expert].swapaxes(1, 2).reshape(-1, n).repeat(32, 0)[:k] - 127.0)
            sums.append(x[row] @ (code_values(self.weight_dtype)[self.weight[expert]] * scale) + 0.0)
        v = gelu(np.array(sums, np.float32))
        codes, scales = mx_quantize(v, y_dtype, scale_alg, dst_type_max, group, grouped=True)
        return codes.view(np.uint8), scales.repeat(group // 32, 1).reshape(len(v), -1, 2)

    def through_numpy(self, weight=None, **options):
        """Return y and yScale from the NumPy API, as uint8."""
        weight = self.weight if weight is None else weight
        dtypes = {"x_dtype": self.x_dtype, "weight_dtype": self.weight_dtype}
        y, scale = quantemu.grouped_matmul_activation_quant(
            self.x, weight, self.x_scale, self.weight_scale, self.counts, group_list_type=1, **dtypes, **options
        )
        return y.view(np.uint8), scale.view(np.uint8)

    def nz_weight(self, transposed=False, padding=0):
        """Return the weight's descriptor, placing each code by its index."""
        experts, k, n = self.weight.shape
        c0 = 256 // ELEMENTS[self.weight_dtype].bits
        rows, columns = (n, k) if transposed else (k, n)
        storage = np.full((experts, -(-columns // c0), -(-rows // 16), 16, c0), padding, np.uint8)
        r, c = np.ogrid[:rows, :columns]
        storage[:, c // c0, r // 16, r % 16, c % c0] = self.weight.swapaxes(1, 2) if transposed else self.weight
        strides, data = (k * n, 1, k) if transposed else None, device_bytes(storage, self.weight_dtype)
        return aclnn.aclCreateTensor((experts, k, n), self.weight_dtype, strides, 0, 29, storage.shape, data)

    def arguments(self, y, y_scale, transposed=False, **changes):
        """Return the aclnn API's arguments, with descriptors for the inputs."""
        _, pairs, n, _ = shape = self.weight_scale.shape
        stored = self.weight_scale.swapaxes(1, 2) if transposed else self.weight_scale
        strides = (n * pairs * 2, 2, 2 * pairs, 1) if transposed else None
        arguments = {
            "x": aclnn.aclCreateTensor(self.x.shape, self.x_dtype, tensorData=device_bytes(self.x, self.x_dtype)),
            "groupList": aclnn.aclCreateTensor([len(self.counts)], INT64, tensorData=np.cumsum(self.counts)),
            "weight": [self.nz_weight(transposed)],
            "weightScale": [aclnn.aclCreateTensor(shape, E8M0, strides, tensorData=stored.copy())],
            "bias": None,
            "xScaleOptional": aclnn.aclCreateTensor(self.x_scale.shape, E8M0, tensorData=self.x_scale.copy()),
            "activationType": "gelu_tanh",
            "groupListType": 0,
            "tuningConfig": None,
            "quantMode": "mx",
            "roundMode": "rint",
            "scaleAlg": 0,
            "dstTypeMax": 0.0,
            "y": y,
            "yScale": y_scale,
        }
        assert set(changes) <= set(arguments)
        return (arguments | changes).values()
