/* The list of code paths. This file is compiled for any CPU, so it is where each path's instructions are tested for. */
#include "kernels.h"

#if defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

extern const Kernels quantemu_portable, quantemu_avx2, quantemu_avxvnni, quantemu_avx512, quantemu_neon;

#define HAS(feature) __builtin_cpu_supports(feature)

#ifdef QUANTEMU_HAS_AVXVNNI
#include <cpuid.h>

/* Clang could compile for it long before HAS knew its name. */
static int has_avx_vnni(void)
{
    unsigned eax, ebx, ecx, edx;
    return __get_cpuid_count(7, 1, &eax, &ebx, &ecx, &edx) && (eax & 1 << 4);
}
#endif

const Kernels *quantemu_usable_path(int index)
{
    const struct {
        const Kernels *path;
        int usable;
    } paths[] = {
        {&quantemu_portable, 1},
#ifdef QUANTEMU_HAS_AVX2
        {&quantemu_avx2, HAS("avx2") && HAS("fma")},
#endif
#ifdef QUANTEMU_HAS_AVXVNNI
        {&quantemu_avxvnni, HAS("avx2") && HAS("fma") && has_avx_vnni()},
#endif
#if defined(QUANTEMU_HAS_AVX512) && defined(QUANTEMU_SIMDE)
        {&quantemu_avx512, 1},
#elif defined(QUANTEMU_HAS_AVX512)
        {&quantemu_avx512, HAS("avx512bw") && HAS("avx512dq") && HAS("avx512vl") && HAS("avx512vnni")},
#endif
#if defined(QUANTEMU_HAS_NEON) && defined(__linux__)
        {&quantemu_neon, (getauxval(AT_HWCAP) & (1 << 20)) != 0}, /* HWCAP_ASIMDDP, which old headers lack */
#elif defined(QUANTEMU_HAS_NEON) && defined(__APPLE__)
        {&quantemu_neon, 1},
#endif
    };
    for (size_t i = 0; i < sizeof paths / sizeof *paths; i++)
        if (paths[i].usable && index-- == 0)
            return paths[i].path;
    return NULL;
}
