"""aclnnGroupedMatmulV5, V4 and WeightNz: the modes in which both matrices are quantized and the split is along M."""
