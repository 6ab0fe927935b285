"""The NumPy API: one call for each operator, with logical arrays in and out."""
