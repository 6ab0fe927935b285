// A W8A8 layer with a scale for each token and each channel, by aclnnQuantMatmulV5. It checks its own result.
#include "aclnnop/aclnn_quant_matmul_v5.h"
#include "device.h"

int main() {
    const int64_t m = 3, k = 40, n = 5;
    std::vector<int8_t> x(m * k), weight(k * n);
    for (size_t i = 0; i < x.size(); i++) x[i] = int(i * 37 % 255) - 127;
    for (size_t i = 0; i < weight.size(); i++) weight[i] = int(i * 91 % 255) - 127;
    // With powers of two for the tokens, the order of the two multiplications can't change a bit.
    const std::vector<float> token_scale{0.5f, 0.25f, 2.0f}, channel_scale{0.011f, 0.002f, 0.007f, 0.013f, 0.005f};

    Device device;
    Buffer x_data(x), weight_data(weight), token_data(token_scale), channel_data(channel_scale), out_data(m * n * 2);
    aclTensor* x1 = x_data.tensor(ACL_INT8, {m, k});
    aclTensor* x2 = weight_data.tensor(ACL_INT8, {k, n});
    aclTensor* x1Scale = token_data.tensor(ACL_FLOAT, {m});
    aclTensor* x2Scale = channel_data.tensor(ACL_FLOAT, {n});
    aclTensor* out = out_data.tensor(ACL_FLOAT16, {m, n});

    uint64_t size;
    aclOpExecutor* executor;
    check(aclnnQuantMatmulV5GetWorkspaceSize(x1, x2, x1Scale, x2Scale, nullptr, nullptr, nullptr, nullptr, nullptr,
                                             false, false, 0, out, &size, &executor));
    Buffer workspace(size);
    check(aclnnQuantMatmulV5(workspace.memory.get(), size, executor, device.stream));
    check(aclrtSynchronizeStream(device.stream));
    for (aclTensor* tensor : {x1, x2, x1Scale, x2Scale, out}) check(aclDestroyTensor(tensor));

    const auto result = out_data.read<aclFloat16>();
    int wrong = 0;
    for (int row = 0; row < m; row++) {
        for (int column = 0; column < n; column++) {
            int32_t sum = 0;
            for (int i = 0; i < k; i++) sum += x[row * k + i] * weight[i * n + column];
            wrong += result[row * n + column] != aclFloatToFloat16(sum * channel_scale[column] * token_scale[row]);
            std::printf("%10.4f", aclFloat16ToFloat(result[row * n + column]));
        }
        std::printf("\n");
    }
    std::printf("%d of %zu outputs differ from the expected bits.\n", wrong, result.size());
    return wrong != 0;
}
