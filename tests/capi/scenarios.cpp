// What only a program with its own main can show. The argument names a scenario; none calls aclInit or aclFinalize.
#include <fenv.h>
#include <signal.h>
#include <sys/wait.h>
#include <unistd.h>

#include <clocale>
#include <string>
#include <thread>

#include "aclnn/opdev/float4_e2m1.h"
#include "aclnnop/aclnn_quant_matmul_v5.h"
#include "aclnnop/aclnn_quantize.h"
#include "device.h"

// A checksum of a matmul that is large enough for several threads.
unsigned multiply(int seed) {
    const int64_t n = 256;
    std::vector<int8_t> values(n * n);
    for (size_t i = 0; i < values.size(); i++) values[i] = (i * i + seed) % 251;
    Buffer x(values), scale(std::vector<float>(n, 0.003f)), out(n * n * 2);
    aclTensor *matrix = x.tensor(ACL_INT8, {n, n}), *scales = scale.tensor(ACL_FLOAT, {n});
    uint64_t size;
    aclOpExecutor* executor;
    check(aclnnQuantMatmulV5GetWorkspaceSize(matrix, matrix, scales, scales, nullptr, nullptr, nullptr, nullptr, nullptr,
                                             false, false, 0, out.tensor(ACL_FLOAT16, {n, n}), &size, &executor));
    check(aclnnQuantMatmulV5(Buffer(size).memory.get(), size, executor, nullptr));
    unsigned sum = 0;
    for (aclFloat16 code : out.read<aclFloat16>()) sum = sum * 31 + code;
    return sum;
}

// The first call, which starts Python, comes from a thread that ends before main does.
void threads() {
    std::vector<std::thread> pool;
    unsigned sums[4] = {};
    std::string messages[4];
    for (int i = 0; i < 4; i++) {
        pool.emplace_back([&, i] {
            aclrtSetDevice(-1 - i);
            for (int run = 0; run < 5; run++) sums[i] += multiply(i);
            messages[i] = aclGetRecentErrMsg();
        });
    }
    for (auto& thread : pool) thread.join();
    for (int i = 0; i < 4; i++) std::printf("%d %s\n", sums[i] == 5 * multiply(i), messages[i].c_str());
}

void warn_twice() {
    Buffer x(std::vector<float>(4, 1.0f)), out(4);
    uint64_t size;
    aclOpExecutor* executor;
    for (int run = 0; run < 2; run++)
        check(aclnnQuantizeGetWorkspaceSize(x.tensor(ACL_FLOAT, {1, 4}), x.tensor(ACL_FLOAT, {1, 4}), nullptr, ACL_INT8,
                                            1, out.tensor(ACL_INT8, {1, 4}), &size, &executor));
}

void keep_the_process_as_it_is() {
    fesetround(FE_UPWARD);
    feenableexcept(FE_INVALID | FE_DIVBYZERO | FE_OVERFLOW);
    signal(SIGINT, SIG_DFL), signal(SIGPIPE, SIG_DFL);  // a background job inherits them ignored
    const unsigned upward = multiply(0);
    struct sigaction interrupt, pipe;
    sigaction(SIGINT, nullptr, &interrupt), sigaction(SIGPIPE, nullptr, &pipe);
    std::printf("%d %d %s", fegetround() == FE_UPWARD, interrupt.sa_handler == SIG_DFL && pipe.sa_handler == SIG_DFL,
                std::setlocale(LC_ALL, nullptr));
    fesetenv(FE_DFL_ENV);
    std::printf(" %d\n", upward == multiply(0));
}

int fork_and_multiply() {
    const unsigned expected = multiply(0);
    if (!fork()) alarm(60), std::exit(multiply(0) != expected);
    int status;
    wait(&status);
    return status != 0;
}

struct FreedAtExit {
    void* memory = nullptr;
    ~FreedAtExit() {
        if (memory) std::printf("%d\n", aclrtFree(memory));
    }
} late;

int main(int, char** arguments) {
    const std::string scenario = arguments[1];
    if (scenario == "threads") threads();
    if (scenario == "warn") warn_twice();
    if (scenario == "process") keep_the_process_as_it_is();
    if (scenario == "fork") return fork_and_multiply();
    if (scenario == "multiply") multiply(0);
    if (scenario == "exit") check(aclrtMalloc(&late.memory, 8, ACL_MEM_MALLOC_HUGE_FIRST));
    if (scenario == "name") std::puts(aclrtGetSocName());
    if (scenario == "fp4")
        while (*++arguments) std::printf("%d ", op::Float4E2M1(std::strtof(*arguments, nullptr)).value);
}
