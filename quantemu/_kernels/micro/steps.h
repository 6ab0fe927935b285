/* Element-by-element work on a tile of float32. */

#define EACH_VECTOR(v) UNROLLED for (int v = 0; v < PANEL_VECTORS; v++)

/* Widen rows of a caller's array into a tile, with zeros after the last column. */
static void load_tile(const Source *source, int rows, int columns, float *tile)
{
    Encoding encoding = source->encoding;
    int width = encoding == FLOAT32 || encoding == INTEGER ? 4 : 2;
    ptrdiff_t stride = source->column_stride;
    char staging[4 * PANEL];
    for (int r = 0; r < rows; r++, tile += PANEL) {
        const char *from = source->data + r * source->row_stride;
        if (columns < PANEL || stride != width) {
            memset(staging, 0, sizeof staging);
            for (int i = 0; i < columns; i++)
                if (width == 4)
                    memcpy(staging + 4 * i, from + i * stride, 4);
                else
                    memcpy(staging + 2 * i, from + i * stride, 2);
            from = staging;
        }
        for (int at = 0; at < PANEL; at += LANES)
            if (encoding == FLOAT32)
                store(tile + at, load(from + 4 * at));
            else if (encoding == INTEGER)
                store(tile + at, (vi)to_float(load(from + 4 * at)));
            else if (encoding == FLOAT16)
                store(tile + at, (vi)load_float16(from + 2 * at));
            else
                store(tile + at, (vi)((vu)load16(from + 2 * at) << 16));
    }
}

/* Apply a step to the tile whose corner is at (row, column) of a problem. The drivers turn a GATE into others. */
static void apply_step(const Step *given, int64_t problem, int64_t row, int64_t column, int rows, int columns,
                       float *tile)
{
    switch (given->op) {
    case GELU: gelu(tile, rows * PANEL); return;
    case ROUND_FLOAT16: round_values(tile, rows * PANEL, FLOAT16); return;
    case ROUND_BFLOAT16: round_values(tile, rows * PANEL, BFLOAT16); return;
    default: break;
    }
    const Step step = *given;
    const ptrdiff_t *stride = step.values.stride;
    const char *corner = step.values.data + problem * stride[0] +
                         (step.tile_columns == 1 ? column : column / step.tile_columns) * stride[2];
    int per_column = stride[2] && step.tile_columns == 1;
    float staging[PANEL];
    for (int r = 0; r < rows; r++, row++, tile += PANEL) {
        const char *values = corner + (step.tile_rows == 1 ? row : row / step.tile_rows) * stride[1];
        if (per_column && columns < PANEL) {
            memset(staging, 0, sizeof staging);
            values = memcpy(staging, values, 4 * (size_t)columns);
        }
        vf operands[PANEL_VECTORS], *results = (vf *)tile;
        EACH_VECTOR(v) operands[v] = (vf)(per_column ? load(values + v * VECTOR_BYTES) : splat(load_word(values)));
        if (step.factor.data) {
            const char *factor = step.factor.data + problem * step.factor.stride[0] + row * step.factor.stride[1];
            EACH_VECTOR(v) operands[v] *= (vf)splat(load_word(factor));
        }
        if (step.op == MULTIPLY) {
            EACH_VECTOR(v) results[v] *= operands[v];
        } else if (step.op == ADD) {
            EACH_VECTOR(v) results[v] += operands[v];
        } else if (step.op == DIVIDE) {
            EACH_VECTOR(v) results[v] /= operands[v];
        } else if (step.op == DIVIDE_INTO) {
            EACH_VECTOR(v) results[v] = operands[v] / results[v];
        } else if (step.op == MINIMUM) {
            EACH_VECTOR(v) results[v] = (vf)choose(results[v] >= operands[v], (vi)operands[v], (vi)results[v]);
        } else if (step.op == MAXIMUM) {
            EACH_VECTOR(v) results[v] = (vf)choose(results[v] <= operands[v], (vi)operands[v], (vi)results[v]);
        } else {
            EACH_VECTOR(v) store(staging + v * LANES, (vi)(results[v] * operands[v]));
            if (step.op == SILU)
                divide_by_one_plus_exp(tile, staging, 0);
            else
                divide_by_one_plus_exp(tile, staging, 1);
        }
    }
}

/* Extremes are kept as integers that rank like the floats, with NaNs beyond the infinities; PANEL to a row. */
static void widen_extremes(const float *tile, int rows, int columns, int32_t *highest, int32_t *lowest)
{
    vi lane;
    UNROLLED for (int i = 0; i < LANES; i++)
        lane[i] = i;
    for (int at = 0; at < rows * PANEL; at += PANEL) {
        vi high = load(highest + at), low = load(lowest + at);
        for (int column = 0; column < columns; column += LANES) {
            vi bits = load(tile + at + column);
            if (columns - column < LANES)
                bits = choose(lane < columns - column, bits, splat(load_word(tile + at)));
            vi rank = bits ^ (vi)((vu)(bits >> 31) >> 1);
            high = maximum(high, rank);
            low = minimum(low, rank);
        }
        store(highest + at, high);
        store(lowest + at, low);
    }
}

static void finish_extremes(const int32_t *highest, const int32_t *lowest, int32_t *result)
{
    result[0] = reduce_max(load(highest));
    result[1] = ~reduce_max(~load(lowest));
}
