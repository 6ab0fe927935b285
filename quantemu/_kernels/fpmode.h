/* The calling thread's floating-point mode. Hosts change it (flush-to-zero, rounding), and results must not follow. */
#ifndef QUANTEMU_FPMODE_H
#define QUANTEMU_FPMODE_H

#include <stdint.h>

/* IEEE_MODE rounds to nearest even, keeps subnormals and traps nothing. TRUNCATING_MODE rounds toward zero.
   The compiler doesn't know that arithmetic depends on the mode, so change it only around calls it cannot inline. */
#if defined(__x86_64__)
enum { IEEE_MODE = 0x1F80, TRUNCATING_MODE = 0x7F80 };

static inline uint64_t get_fp_mode(void)
{
    uint32_t mode;
    __asm__ volatile("stmxcsr %0" : "=m"(mode));
    return mode;
}

static inline void set_fp_mode(uint64_t mode)
{
    uint32_t control = (uint32_t)mode;
    __asm__ volatile("ldmxcsr %0" : : "m"(control) : "memory");
}
#elif defined(__aarch64__)
enum { IEEE_MODE = 0, TRUNCATING_MODE = 3 << 22 };

static inline uint64_t get_fp_mode(void)
{
    uint64_t mode;
    __asm__ volatile("mrs %0, fpcr" : "=r"(mode));
    return mode;
}

static inline void set_fp_mode(uint64_t mode) { __asm__ volatile("msr fpcr, %0" : : "r"(mode) : "memory"); }
#else
#include <fenv.h>
enum { IEEE_MODE = FE_TONEAREST, TRUNCATING_MODE = FE_TOWARDZERO };

static inline uint64_t get_fp_mode(void) { return (uint64_t)fegetround(); }
static inline void set_fp_mode(uint64_t mode) { fesetround((int)mode); }
#endif

#endif
