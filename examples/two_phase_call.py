"""An aclnnQuantMatmulV5 program in the manual's style, ported line by line, that checks its own result.

Comments that begin with `//` give the C++ that a line stands for. A bytearray stands for device memory, and there
is no device, context or stream to set up. Out-parameters come back as results, with the status last.
"""

import sys
from typing import Any

import numpy as np
from numpy.typing import NDArray

import quantemu
from quantemu import aclnn


def check(status: int, call: str) -> None:
    # // CHECK_RET(ret == ACL_SUCCESS, LOG_PRINT(...); return ret);
    if status != aclnn.ACLNN_SUCCESS:
        sys.exit(f"{call} failed with {int(status)}: {aclnn.aclGetRecentErrMsg()}")


def create_tensor(host: NDArray[Any], data_type: int, size: int | None = None) -> tuple[Any, bytearray]:
    # // aclrtMalloc(&address, size, ...); aclrtMemcpy(address, size, host, ..., ACL_MEMCPY_HOST_TO_DEVICE);
    device = bytearray(size or host.nbytes)
    device[: host.nbytes] = host.tobytes()
    strides = [stride // host.itemsize for stride in host.strides]
    # // aclCreateTensor(shape, rank, dataType, strides, 0, ACL_FORMAT_ND, shape, rank, address);
    return aclnn.aclCreateTensor(host.shape, data_type, strides, 0, aclnn.ACL_FORMAT_ND, host.shape, device), device


def main() -> None:
    # // aclInit(nullptr); aclrtSetDevice(0); aclrtCreateStream(&stream);
    quantemu.set_soc("Ascend910B")
    stream = None

    # 1. Make the inputs and the output.
    m, k, n = 4, 70, 6
    random = np.random.default_rng(0)
    x1_host = random.integers(-128, 128, (m, k), np.int8)
    x2_host = random.integers(-128, 128, (k, n), np.int8)
    bias_host = random.integers(-1000, 1000, n, np.int32)
    scale_host = random.uniform(0.001, 0.01, n).astype(np.float32)

    # // aclnnCalculateMatmulWeightSizeV2(shape, ACL_INT8, &weightSize);
    weight_size, status = aclnn.aclnnCalculateMatmulWeightSizeV2(aclnn.aclCreateIntArray([k, n]), aclnn.ACL_INT8)
    check(status, "aclnnCalculateMatmulWeightSizeV2")
    x1, _ = create_tensor(x1_host, aclnn.ACL_INT8)
    x2, _ = create_tensor(x2_host, aclnn.ACL_INT8, weight_size)
    bias, _ = create_tensor(bias_host, aclnn.ACL_INT32)
    scale, _ = create_tensor(scale_host, aclnn.ACL_FLOAT)
    scale_words, _ = create_tensor(np.zeros(n, np.uint64), aclnn.ACL_UINT64)
    out, out_device = create_tensor(np.zeros((m, n), np.float16), aclnn.ACL_FLOAT16)

    # 2. Convert the weight to FRACTAL_NZ, in place.
    # // aclnnTransMatmulWeightGetWorkspaceSize(x2, &workspaceSize, &executor);
    size, executor, status = aclnn.aclnnTransMatmulWeightGetWorkspaceSize(x2)
    check(status, "aclnnTransMatmulWeightGetWorkspaceSize")
    # // if (workspaceSize > 0) aclrtMalloc(&workspace, workspaceSize, ...);
    workspace = bytearray(size) if size > 0 else None
    check(aclnn.aclnnTransMatmulWeight(workspace, size, executor, stream), "aclnnTransMatmulWeight")

    # 3. Pack the float32 scales into the chip's 64-bit words.
    # // aclnnTransQuantParamV2GetWorkspaceSize(scale, nullptr, scaleWords, &workspaceSize, &executor);
    size, executor, status = aclnn.aclnnTransQuantParamV2GetWorkspaceSize(scale, None, scale_words)
    check(status, "aclnnTransQuantParamV2GetWorkspaceSize")
    workspace = bytearray(size) if size > 0 else None
    check(aclnn.aclnnTransQuantParamV2(workspace, size, executor, stream), "aclnnTransQuantParamV2")

    # 4. Multiply.
    # // aclnnQuantMatmulV5GetWorkspaceSize(x1, x2, nullptr, scaleWords, nullptr, nullptr, nullptr, nullptr, bias,
    # //                                    false, false, 0, out, &workspaceSize, &executor);
    size, executor, status = aclnn.aclnnQuantMatmulV5GetWorkspaceSize(
        x1, x2, None, scale_words, None, None, None, None, bias, False, False, 0, out
    )
    check(status, "aclnnQuantMatmulV5GetWorkspaceSize")
    workspace = bytearray(size) if size > 0 else None
    check(aclnn.aclnnQuantMatmulV5(workspace, size, executor, stream), "aclnnQuantMatmulV5")

    # 5. Read the result and free the descriptors.
    # // aclrtSynchronizeStream(stream); aclrtMemcpy(result, size, outAddress, size, ACL_MEMCPY_DEVICE_TO_HOST);
    result = np.frombuffer(out_device, np.float16).reshape(m, n)
    for tensor in (x1, x2, bias, scale, scale_words, out):
        aclnn.aclDestroyTensor(tensor)
    print(result)

    # A word keeps 10 of a scale's 23 fraction bits, and the product is rounded to float32 and then to float16.
    sums = x1_host.astype(np.int32) @ x2_host + bias_host
    cut_scale = (scale_host.view(np.uint32) & np.uint32(0xFFFFE000)).view(np.float32)
    expected = (sums.astype(np.float32) * cut_scale).astype(np.float16)
    if result.tobytes() != expected.tobytes():
        sys.exit(f"The result should have been\n{expected}")
    textbook = (sums * scale_host).astype(np.float16)
    print(f"All {result.size} outputs have the expected bits.")
    print(f"The textbook formula, (x1 @ x2 + bias) * scale, differs in {np.count_nonzero(result != textbook)} of them.")


if __name__ == "__main__":
    main()
