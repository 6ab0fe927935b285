"""The operators that put weights and scales into the form that a matmul reads."""
