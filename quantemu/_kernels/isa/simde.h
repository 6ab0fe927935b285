/* AVX-512 intrinsics in plain C, so that tests can run that path on any CPU. */
#define SIMDE_ENABLE_NATIVE_ALIASES
#include <simde/x86/avx512.h>
#include <simde/x86/f16c.h>
