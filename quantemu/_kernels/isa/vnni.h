/* The dot products of AVX-512 VNNI and AVX-VNNI. Each path first defines DOT, to spell the instruction. */

INLINE vi dot_quads(vi sums, vi weights, vi activations)
{
    DOT(dpbusd, sums, weights, activations);
    return sums;
}

INLINE vi dot_pairs(vi sums, vi a, vi b)
{
    DOT(dpwssd, sums, a, b);
    return sums;
}
