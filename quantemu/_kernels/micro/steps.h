/* Element-by-element work on a tile of float32. Its rows are padded to a multiple of PANEL. */

#define EACH_VECTOR(v) UNROLLED for (int v = 0; v < PANEL_VECTORS; v++)

/* Widen `count` dense elements, a multiple of PANEL. */
INLINE void widen(const Source *source, const char *from, int count, float *restrict to)
{
#define WIDEN(width, value)                                                 \
    for (int done = 0; done < count; done += PANEL) {                       \
        UNROLLED for (int at = 0; at < (width) * PANEL; at += CACHE_LINE)   \
            __builtin_prefetch((const void *)((uintptr_t)from + at + ahead)); \
        EACH_VECTOR(v) {                                                    \
            store(to + done + v * LANES, (vi)(value));                      \
            from += (width) * LANES;                                        \
        }                                                                   \
    }
    const int ahead = count > PANEL ? 2048 : 256;
    const float *values = source->values;
    if (source->encoding == BFLOAT16) {
        WIDEN(2, (vu)load16(from) << 16)
    } else if (source->encoding == FLOAT16) {
        WIDEN(2, load_float16(from))
    } else if (source->encoding == FLOAT32) {
        WIDEN(4, load(from))
    } else if (source->encoding == BY_TABLE) {
        UNROLLED for (int i = 0; i < count; i++) /* one at a time, which is faster than a gather */
            ((volatile float *)to)[i] = values[(uint8_t)from[i]];
    } else if (source->width == 4) {
        WIDEN(4, to_float(load(from)))
    } else {
        for (int i = 0; i < count; i++)
            to[i] = (int8_t)from[i];
    }
#undef WIDEN
}

/* Widen rows of a caller's array into a tile. The padding is that of zero bytes. */
static void load_tile(const Source *source, int rows, int columns, float *tile)
{
    int pitch = round_up(columns, PANEL), direct = source->column_stride == source->width ? columns & -PANEL : 0;
    Source rest = *source;
    for (int r = 0; r < rows; r++, tile += pitch) {
        const char *from = source->data + r * source->row_stride;
        widen(source, from, direct, tile);
        for (int at = direct; at < columns; at += PANEL) {
            char staging[4 * PANEL] = {0};
            rest.data = from + at * source->column_stride;
            if (source->column_stride == source->width)
                memcpy(staging, rest.data, (size_t)((columns - at) * source->width));
            else
                gather(&rest, 1, least(PANEL, columns - at), staging, 0);
            widen(source, staging, PANEL, tile + at);
        }
    }
}

/* Encode a tile into a caller's array. It has at most MX_RUN values to a row. */
static void store_tile(const Store *format, const float *tile, int rows, int columns, char *out, ptrdiff_t row_stride)
{
    char staging[4 * MX_RUN];
    int pitch = round_up(columns, PANEL), bytes = columns * format->bits / 8;
    if (pitch == PANEL) /* a matmul's next tile lies below, a few lines to a row, where the hardware doesn't look */
        for (int r = rows; r < 2 * rows; r++)
            for (int at = 0; at < bytes + CACHE_LINE; at += CACHE_LINE)
                __builtin_prefetch((const void *)((uintptr_t)out + (uintptr_t)(r * row_stride + at)), 0, 2);
    if (columns == pitch && format->bits > 4) {
        encode_tile(format, tile, rows, pitch, out, row_stride);
        return;
    }
    int size = most(format->bits, 8) / 8 * pitch, together = (int)sizeof staging / size;
    for (int r = 0; r < rows; r += together) {
        encode_tile(format, tile + r * pitch, least(together, rows - r), pitch, staging, size);
        copy_rows(format->bits == 4 ? PACK_NIBBLES : SAME_WIDTH, staging, size, least(together, rows - r), bytes,
                  out + r * row_stride, row_stride);
    }
}

/* The operands of up to PANEL columns from `column` on. `values` is their row. */
INLINE void load_operands(const Step *step, const char *values, int64_t column, int columns, vf operands[PANEL_VECTORS])
{
    int64_t share = step->tile_columns;
    float staging[PANEL];
    if (share == 1 && columns >= PANEL) {
        EACH_VECTOR(v) operands[v] = (vf)load(values + 4 * (column + v * LANES));
    } else if (share % PANEL == 0) {
        EACH_VECTOR(v) operands[v] = (vf)splat(load_word(values + 4 * (column / share)));
    } else if (share == BLOCK && columns >= PANEL) {
        EACH_VECTOR(v) operands[v] = (vf)splat(load_word(values + 4 * (column / BLOCK + v * LANES / BLOCK)));
    } else {
        memset(staging, 0, sizeof staging);
        if (share == 1)
            memcpy(staging, values + 4 * column, 4 * (size_t)columns);
        else
            NOT_UNROLLED for (int i = 0; i < least(columns, PANEL); i++)
                memcpy(staging + i, values + 4 * ((column + i) / share), 4);
        EACH_VECTOR(v) operands[v] = (vf)load(staging + v * LANES);
    }
}

INLINE void operate(Op op, vf *results, const vf operands[PANEL_VECTORS])
{
    vf exponents[PANEL_VECTORS];
    if (op == MULTIPLY) {
        EACH_VECTOR(v) results[v] *= operands[v];
    } else if (op == ADD) {
        EACH_VECTOR(v) results[v] += operands[v];
    } else if (op == DIVIDE) {
        EACH_VECTOR(v) results[v] /= operands[v];
    } else if (op == DIVIDE_INTO) {
        EACH_VECTOR(v) results[v] = operands[v] / results[v];
    } else if (op == MINIMUM) {
        EACH_VECTOR(v) results[v] = (vf)choose(results[v] >= operands[v], (vi)operands[v], (vi)results[v]);
    } else if (op == MAXIMUM) {
        EACH_VECTOR(v) results[v] = (vf)choose(results[v] <= operands[v], (vi)operands[v], (vi)results[v]);
    } else {
        EACH_VECTOR(v) exponents[v] = results[v] * operands[v];
        if (op == SILU)
            divide_by_one_plus_exp((float *)results, (const float *)exponents, 0);
        else
            divide_by_one_plus_exp((float *)results, (const float *)exponents, 1);
    }
}

NOINLINE void apply_any_step(const Step step, int64_t problem, int64_t row, int64_t column, int rows, int columns,
                             float *tile)
{
    const ptrdiff_t *stride = step.values.stride, *factor_stride = step.factor.stride;
    for (int r = 0; r < rows; r++, row++) {
        const char *values = step.values.data + problem * stride[0] +
                             (step.tile_rows == 1 ? row : row / step.tile_rows) * stride[1];
        for (int at = 0; at < columns; at += PANEL, tile += PANEL) {
            vf operands[PANEL_VECTORS];
            if (stride[2])
                load_operands(&step, values, column + at, columns - at, operands);
            else
                EACH_VECTOR(v) operands[v] = (vf)splat(load_word(values));
            if (step.factor.data) {
                const char *factor = step.factor.data + problem * factor_stride[0] + row * factor_stride[1];
                EACH_VECTOR(v) operands[v] *= (vf)splat(load_word(factor));
            }
            operate(step.op, (vf *)tile, operands);
        }
    }
}

/* The usual steps have one value for each row, or for each column. Either is loaded only once. */
INLINE void apply_vector(Op op, const Step *step, const char *values, int64_t column, int rows, int columns,
                         float *tile)
{
    const ptrdiff_t row_stride = step->values.stride[1], pitch = round_up(columns, PANEL);
    vf operands[PANEL_VECTORS];
    if (step->values.stride[2])
        for (int at = 0; at < columns; at += PANEL) {
            load_operands(step, values, column + at, columns - at, operands);
            for (int r = 0; r < rows; r++)
                operate(op, (vf *)(tile + r * pitch + at), operands);
        }
    else
        for (int r = 0; r < rows; r++, values += row_stride) {
            EACH_VECTOR(v) operands[v] = (vf)splat(load_word(values));
            for (int at = 0; at < columns; at += PANEL, tile += PANEL)
                operate(op, (vf *)tile, operands);
        }
}

/* Apply a step to the tile whose corner is at (row, column) of a problem. The drivers turn a GATE into others. */
static void apply_step(const Step *step, int64_t problem, int64_t row, int64_t column, int rows, int columns,
                       float *tile)
{
    int count = rows * round_up(columns, PANEL);
    const ptrdiff_t *stride = step->values.stride;
    int is_vector = !step->factor.data && step->tile_rows == 1 && (!stride[1] || !stride[2] || rows == 1);
#define APPLY_VECTOR(op) apply_vector(op, step, step->values.data + problem * stride[0] + row * stride[1], column, \
                                      rows, columns, tile)
    if (step->op == MULTIPLY && is_vector)
        APPLY_VECTOR(MULTIPLY);
    else if (step->op == ADD && is_vector)
        APPLY_VECTOR(ADD);
    else if (step->op == DIVIDE && is_vector)
        APPLY_VECTOR(DIVIDE);
    else if (step->op == GELU)
        gelu(tile, count);
    else if (step->op == ROUND_FLOAT16)
        round_values(tile, count, FLOAT16);
    else if (step->op == ROUND_BFLOAT16)
        round_values(tile, count, BFLOAT16);
    else
        apply_any_step(*step, problem, row, column, rows, columns, tile);
#undef APPLY_VECTOR
}

/* Extremes are kept as integers that rank like the floats, with NaNs beyond the infinities. */
INLINE vi rank_of(vi bits) { return bits ^ (vi)((vu)(bits >> 31) >> 1); }

/* Take part of a tile's row into the highest rank, ranks[0], and the lowest. */
static void widen_extremes(const float *values, int count, int32_t *ranks)
{
    vi high = splat(ranks[0]), low = splat(ranks[1]), lane;
    UNROLLED for (int i = 0; i < LANES; i++)
        lane[i] = i;
    int at = 0;
    for (; at + 2 * LANES <= count; at += 2 * LANES) {
        vi first = rank_of(load(values + at)), second = rank_of(load(values + at + LANES));
        high = maximum(high, maximum(first, second));
        low = minimum(low, minimum(first, second));
    }
    for (; at < count; at += LANES) {
        vi rank = rank_of(choose(lane < count - at, load(values + at), splat(load_word(values))));
        high = maximum(high, rank);
        low = minimum(low, rank);
    }
    ranks[0] = reduce_max(high);
    ranks[1] = ~reduce_max(~low);
}
