/* The list of code paths. To add one, write isa/NAME.c, name its compiler flags in setup.py and test for it here. */
#include "kernels.h"

#if defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

extern const Kernels quantemu_portable, quantemu_avx2, quantemu_avx512, quantemu_neon;

int quantemu_usable_paths(const Kernels *paths[MAX_PATHS])
{
    int count = 0;
    paths[count++] = &quantemu_portable;
#ifdef QUANTEMU_HAS_AVX2
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"))
        paths[count++] = &quantemu_avx2;
#endif
#if defined(QUANTEMU_HAS_AVX512) && defined(QUANTEMU_SIMDE)
    paths[count++] = &quantemu_avx512;
#elif defined(QUANTEMU_HAS_AVX512)
    if (__builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
        __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512vnni"))
        paths[count++] = &quantemu_avx512;
#endif
#if defined(QUANTEMU_HAS_NEON) && defined(__linux__)
    if (getauxval(AT_HWCAP) & (1 << 20)) /* HWCAP_ASIMDDP, which old headers lack */
        paths[count++] = &quantemu_neon;
#elif defined(QUANTEMU_HAS_NEON) && defined(__APPLE__)
    paths[count++] = &quantemu_neon;
#endif
    return count;
}

/* Half of Zen's vector units cannot multiply. With 512 bits, Intel's cores have only two, which do either job. */
int quantemu_has_spare_adders(void)
{
#ifdef QUANTEMU_HAS_AVX512
    return __builtin_cpu_is("amd") != 0;
#else
    return 0;
#endif
}
