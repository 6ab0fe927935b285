"""aclnnQuantMatmulV5, V4, V3 and WeightNz: four versions with one set of checks."""
