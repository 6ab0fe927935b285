// Two experts' MXFP8 matmuls, then GELU and MX quantization, on Ascend950. It checks its own result.
#include "aclnnop/aclnn_grouped_matmul_activation_quant_weight_nz.h"
#include "device.h"

using Bytes = std::vector<uint8_t>;

int main() {
    const int64_t experts = 2, m = 5, k = 64, n = 64;
    const uint8_t one = 0x38, one_and_a_half = 0x3C, scale_of_one = 127;  // E4M3 and E8M0 codes
    const std::vector<int64_t> rows_of_expert{2, 3};
    // Each expert's weight holds one value, so that its bytes are the same in any layout.
    Bytes weights(k * n, one);
    weights.resize(experts * k * n, one_and_a_half);

    Device device;
    Buffer x_data(Bytes(m * k, one)), x_scale_data(Bytes(m * k / 32, scale_of_one)), group_data(rows_of_expert);
    Buffer weight_data(weights), weight_scale_data(Bytes(experts * n * k / 32, scale_of_one));
    Buffer y_data(m * n), y_scale_data(m * n / 32);
    aclTensor* x = x_data.tensor(ACL_FLOAT8_E4M3FN, {m, k});
    aclTensor* xScale = x_scale_data.tensor(ACL_FLOAT8_E8M0, {m, k / 64, 2});
    aclTensor* groupList = group_data.tensor(ACL_INT64, {experts});
    aclTensor* y = y_data.tensor(ACL_FLOAT8_E4M3FN, {m, n});
    aclTensor* yScale = y_scale_data.tensor(ACL_FLOAT8_E8M0, {m, n / 64, 2});
    aclTensor* stack = weight_data.tensor(ACL_FLOAT8_E4M3FN, {experts, k, n}, {experts, n / 32, k / 16, 16, 32});
    aclTensor* scales = weight_scale_data.tensor(ACL_FLOAT8_E8M0, {experts, k / 64, n, 2});
    aclTensorList* weight = aclCreateTensorList(&stack, 1);
    aclTensorList* weightScale = aclCreateTensorList(&scales, 1);

    uint64_t size;
    aclOpExecutor* executor;
    check(aclnnGroupedMatmulActivationQuantWeightNzGetWorkspaceSize(
        x, groupList, weight, weightScale, nullptr, xScale, "gelu_tanh", /* groupListType: counts */ 1, nullptr, "mx",
        "rint", 0, 0.0f, y, yScale, &size, &executor));
    Buffer workspace(size);
    check(aclnnGroupedMatmulActivationQuantWeightNz(workspace.memory.get(), size, executor, device.stream));
    check(aclrtSynchronizeStream(device.stream));
    for (aclTensor* tensor : {x, xScale, groupList, y, yScale}) check(aclDestroyTensor(tensor));
    for (aclTensorList* list : {weight, weightScale}) check(aclDestroyTensorList(list));

    // The sums are 64 and 96, which GELU leaves alone. They become 256 and 384, with a scale of 1/4.
    const Bytes codes = y_data.read<uint8_t>(), exponents = y_scale_data.read<uint8_t>();
    int wrong = 0;
    for (int i = 0; i < m * n; i++)
        wrong += codes[i] != (i / n < rows_of_expert[0] ? 0x78 : 0x7C) || exponents[i / 32] != scale_of_one - 2;
    for (int row = 0; row < m; row++)
        std::printf("row %d: code 0x%02X, scale 2^%d\n", row, codes[row * n], exponents[row * n / 32] - scale_of_one);
    std::printf("%d of %zu outputs differ from the expected bits.\n", wrong, codes.size());
    return wrong != 0;
}
