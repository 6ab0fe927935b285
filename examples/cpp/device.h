// What the examples share: checking a status, and owning a device and its memory.
#pragma once

#include <cstdio>
#include <cstdlib>
#include <memory>
#include <vector>

#include "acl/acl.h"
#include "aclnn/acl_meta.h"

using Shape = std::vector<int64_t>;

inline void check(int status) {
    if (status == ACL_SUCCESS) return;
    const char* message = aclGetRecentErrMsg();
    std::printf("Failed with %d: %s\n", status, message ? message : "");
    std::exit(1);
}

struct Device {
    aclrtStream stream = nullptr;

    Device() {
        check(aclInit(nullptr));
        check(aclrtSetDevice(0));
        check(aclrtCreateStream(&stream));
    }
    ~Device() {
        aclrtDestroyStream(stream);
        aclrtResetDevice(0);
        aclFinalize();
    }
};

struct Buffer {
    std::unique_ptr<void, aclError (*)(void*)> memory{nullptr, aclrtFree};
    size_t size;

    explicit Buffer(size_t bytes) : size(bytes) {
        void* address = nullptr;
        if (size) check(aclrtMalloc(&address, size, ACL_MEM_MALLOC_HUGE_FIRST));
        memory.reset(address);
    }

    template <class T>
    explicit Buffer(const std::vector<T>& host) : Buffer(host.size() * sizeof(T)) {
        check(aclrtMemcpy(memory.get(), size, host.data(), size, ACL_MEMCPY_HOST_TO_DEVICE));
    }

    template <class T>
    std::vector<T> read() const {
        std::vector<T> host(size / sizeof(T));
        check(aclrtMemcpy(host.data(), size, memory.get(), size, ACL_MEMCPY_DEVICE_TO_HOST));
        return host;
    }

    // A contiguous tensor, which is in FRACTAL_NZ if `fractals` gives the shape of its storage.
    aclTensor* tensor(aclDataType dtype, const Shape& shape, const Shape& fractals = {}) const {
        const Shape& storage = fractals.empty() ? shape : fractals;
        const aclFormat format = fractals.empty() ? ACL_FORMAT_ND : ACL_FORMAT_FRACTAL_NZ;
        return aclCreateTensor(shape.data(), shape.size(), dtype, nullptr, 0, format, storage.data(), storage.size(),
                               memory.get());
    }
};
