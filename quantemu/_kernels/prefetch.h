/* Asking for the next K block of weights, a few cache lines at a time, while the current one is being multiplied.
   A K block is many short runs far apart, which the hardware's own prefetcher doesn't foresee. */
#ifndef QUANTEMU_PREFETCH_H
#define QUANTEMU_PREFETCH_H

#include "kernels.h"

/* The cache lines form a grid. Each pass goes along its longer side: `length` lines, `step` bytes apart. */
typedef struct Prefetch {
    uintptr_t next;
    int64_t step, to_next_pass;
    int passes, length, left, per_turn;
} Prefetch;

/* Spread a K block over `turns` calls of prefetch_some. Layouts without dense runs get nothing. */
static inline void plan_prefetch(Prefetch *plan, const Matrix *matrix, int64_t column, int columns, int64_t k,
                                 int64_t count, int turns)
{
    int64_t outer = matrix->k_is_inner ? column : k, outers = matrix->k_is_inner ? columns : count;
    int64_t inner = matrix->k_is_inner ? k : column, inners = matrix->k_is_inner ? count : columns;
    int64_t block = matrix->block, at = matrix->start + outer * matrix->outer_stride;
    int halved = matrix->bits == 4;
    *plan = (Prefetch){0};
    if (count <= 0 || matrix->inner_stride != 1 || (block && matrix->outer_stride != block))
        return;
    at += block ? inner / block * matrix->block_stride : inner;
    uintptr_t first = (uintptr_t)matrix->data + (uintptr_t)(at >> halved);
    int64_t stride = (block ? matrix->block_stride : matrix->outer_stride) >> halved;
    int64_t run_size = (block ? outers * block : inners) >> halved;
    /* Along k, the line in which a run begins came with the K block before. */
    int64_t skipped = matrix->k_is_inner && !block ? (int64_t)(-first % CACHE_LINE) : -(int64_t)(first % CACHE_LINE);
    int runs = (int)(block ? (inners + block - 1) / block : outers);
    int lines = (int)((run_size - skipped + CACHE_LINE - 1) / CACHE_LINE);
    plan->next = first + (uintptr_t)skipped;
    plan->passes = block ? runs : lines;
    plan->left = plan->length = block ? lines : runs;
    plan->step = block ? CACHE_LINE : stride;
    plan->to_next_pass = (block ? stride : CACHE_LINE) - plan->length * plan->step;
    plan->per_turn = (runs * lines + turns - 1) / turns;
}

static inline void prefetch_some(Prefetch *plan)
{
    uintptr_t next = plan->next;
    for (int wanted = plan->per_turn; wanted > 0 && plan->passes > 0;) {
        int count = wanted < plan->left ? wanted : plan->left;
        for (int i = 0; i < count; i++, next += (uintptr_t)plan->step)
            __builtin_prefetch((const void *)next, 0, 2);
        wanted -= count;
        if ((plan->left -= count) == 0) {
            next += (uintptr_t)plan->to_next_pass;
            plan->left = plan->length;
            plan->passes--;
        }
    }
    plan->next = next;
}

#endif
