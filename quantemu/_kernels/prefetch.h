/* Asking for the next K block of weights, a few cache lines at a time, while the current one is being multiplied.
   A K block is many short runs far apart, which the hardware's own prefetcher doesn't foresee. */
#ifndef QUANTEMU_PREFETCH_H
#define QUANTEMU_PREFETCH_H

#include "kernels.h"

typedef struct {
    uintptr_t run;
    int64_t runs, run_size, stride, done, per_turn;
} Prefetch;

/* Spread a K block over `turns` calls of prefetch_some. Layouts without dense runs get nothing. */
static inline void plan_prefetch(Prefetch *plan, const Matrix *matrix, int64_t column, int columns, int64_t k,
                                 int64_t count, int turns)
{
    int64_t outer = matrix->k_is_inner ? column : k, outers = matrix->k_is_inner ? columns : count;
    int64_t inner = matrix->k_is_inner ? k : column, inners = matrix->k_is_inner ? count : columns;
    int64_t block = matrix->block, at = matrix->start + outer * matrix->outer_stride;
    int per_byte = 8 / matrix->bits;
    *plan = (Prefetch){0};
    if (count <= 0 || matrix->inner_stride != 1 || (block && matrix->outer_stride != block))
        return;
    at += block ? inner / block * matrix->block_stride : inner;
    plan->run = (uintptr_t)matrix->data + (uintptr_t)(at / per_byte);
    plan->runs = block ? (inners + block - 1) / block : outers;
    plan->run_size = (block ? outers * block : inners) / per_byte + (int64_t)(plan->run % CACHE_LINE);
    plan->stride = (block ? matrix->block_stride : matrix->outer_stride) / per_byte;
    plan->per_turn = plan->runs * ((plan->run_size + CACHE_LINE - 1) / CACHE_LINE) / turns + 1;
}

static inline void prefetch_some(Prefetch *plan)
{
    for (int64_t i = 0; i < plan->per_turn && plan->runs; i++) {
        __builtin_prefetch((const void *)(plan->run + (uintptr_t)plan->done), 0, 2);
        plan->done += CACHE_LINE;
        if (plan->done >= plan->run_size) {
            plan->run += (uintptr_t)plan->stride;
            plan->runs--;
            plan->done = 0;
        }
    }
}

#endif
