/* Choosing E8M0 scales, for the MX quantizer and the grouped operator alike. */

/* The scale bytes for blocks whose largest magnitudes have the bits `amax`, and what to multiply the blocks by. */
INLINE vi choose_scales(const MxRule *rule, vi amax, vf *multipliers)
{
    vi special = amax >= EXPONENT, scales;
    vi is_kept = amax >= bits_of(rule->flush_below);
    amax = maximum(amax & ~special, (amax != 0) & bits_of(rule->lowest_amax));
    if (rule->rule == CEILING) {
        vi ratio = (vi)((vf)amax * rule->inverse_limit);
        vi threshold = (ratio < 1 << 23) & (rule->subnormal_carry ? 0x400000 : 0x7FFFFF);
        scales = minimum((ratio >> 23) - ((ratio & 0x7FFFFF) > threshold), splat(254));
    } else {
        if (rule->rule == CARRY)
            amax = (rule->truncate_amax ? amax : round_to_bfloat16(amax)) + (rule->carry << 16);
        scales = minimum(maximum((amax >> 23) - rule->emax, splat(0)), splat(254));
    }
    vi multiplier = maximum((254 - scales) << 23, splat(bits_of(0x1p-127f)));
    if (rule->rule != CEILING)
        multiplier &= (scales != 0) | is_kept;
    *multipliers = (vf)choose(special, splat(QUIET_NAN), multiplier);
    return scales | (special & 255);
}

INLINE void store_scales(uint8_t *to, vi scales)
{
    vi bytes = narrow_to_bytes((vi[4]){scales});
    memcpy(to, &bytes, LANES);
}

/* The cast must see the exact product, and to directed rounding one that underflows is not a zero. */
INLINE vf apply_scale(vf value, vf multiplier, Rounding rounding)
{
    vf product = value * multiplier;
    if (rounding == DOWN || rounding == UP)
        product = (vf)((vi)product | ((product == 0) & (value != 0) & (multiplier != 0) & 1));
    return product;
}

/* Scale consecutive blocks in place and write their scale bytes. They hold at most MX_RUN elements. */
static void mx_scale_run(const MxRule *rule, Rounding rounding, float *values, int blocks, int block, uint8_t *scales)
{
    int32_t amax[MX_RUN / BLOCK] = {0};
    float multipliers[MX_RUN / BLOCK];
    uint8_t bytes[MX_RUN / BLOCK];
    for (int b = 0; b < blocks; b++) {
        vi largest = {0};
        for (int at = b * block; at < (b + 1) * block; at += BLOCK)
            UNROLLED for (int i = 0; i < BLOCK; i += LANES)
                largest = maximum(largest, load(values + at + i) & MAGNITUDE);
        amax[b] = reduce_max(largest);
    }
    for (int b = 0; b < blocks; b += LANES) {
        vf multiplier;
        store_scales(bytes + b, choose_scales(rule, load(amax + b), &multiplier));
        store(multipliers + b, (vi)multiplier);
    }
    for (int b = 0; b < blocks; b++)
        for (int at = b * block; at < (b + 1) * block; at += BLOCK)
            UNROLLED for (int i = 0; i < BLOCK; i += LANES)
                store(values + at + i,
                      (vi)apply_scale((vf)load(values + at + i), splat_float(multipliers[b]), rounding));
    memcpy(scales, bytes, (size_t)blocks);
}

/* Quantize one block down each of up to PANEL columns. `scales` gets PANEL bytes. */
static void mx_quantize_columns(const MxRule *rule, const Store *format, const Source *source, int rows, int columns,
                                char *out, ptrdiff_t row_stride, uint8_t *scales)
{
    vi tile[BLOCK][PANEL_VECTORS], amax[PANEL_VECTORS] = {{0}};
    vf multipliers[PANEL_VECTORS];
    Source part = *source;
    for (int row = 0; row < rows; row += BLOCK) {
        part.data = source->data + row * source->row_stride;
        load_tile(&part, least(BLOCK, rows - row), columns, (float *)tile);
        for (int r = 0; r < least(BLOCK, rows - row); r++)
            for (int v = 0; v < PANEL_VECTORS; v++)
                amax[v] = maximum(amax[v], tile[r][v] & MAGNITUDE);
    }
    for (int v = 0; v < PANEL_VECTORS; v++)
        store_scales(scales + v * LANES, choose_scales(rule, amax[v], &multipliers[v]));
    for (int row = 0; row < rows; row += BLOCK) {
        int count = least(BLOCK, rows - row);
        part.data = source->data + row * source->row_stride;
        if (rows > BLOCK)
            load_tile(&part, count, columns, (float *)tile);
        for (int r = 0; r < count; r++)
            for (int v = 0; v < PANEL_VECTORS; v++)
                tile[r][v] = (vi)apply_scale((vf)tile[r][v], multipliers[v], format->rounding);
        store_tile(format, (const float *)tile, count, columns, out + row * row_stride, row_stride);
    }
}
