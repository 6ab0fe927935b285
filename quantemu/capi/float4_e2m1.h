// CANN's host type for an FP4 value, as far as programs use it to fill a tensor.
#pragma once

#include <cmath>
#include <cstdint>

namespace op {

struct Float4E2M1 {
    struct FromBitsTag {};
    static constexpr FromBitsTag FromBits() { return {}; }

    uint8_t value;  // the code

    constexpr Float4E2M1() : value(0) {}
    constexpr Float4E2M1(uint8_t bits, FromBitsTag) : value(bits & 15) {}

    // Ties go to even. Below 1, CANN's type rounds to two significant bits and then truncates, hence the first bounds.
    Float4E2M1(float number) : value(7) {
        if (std::isnan(number)) return;
        const float size = std::fabs(number);
        value = 8 * std::signbit(number) + (size >= 0.4375f) + (size >= 0.875f) + (size > 1.25f) + (size >= 1.75f) +
                (size > 2.5f) + (size >= 3.5f) + (size > 5.0f);
    }

    operator float() const {
        const float sizes[] = {0, 0.5f, 1, 1.5f, 2, 3, 4, 6};
        return value & 8 ? -sizes[value & 7] : sizes[value & 7];
    }
};

}  // namespace op
