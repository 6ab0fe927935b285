"""The operators that share the rows of x among experts."""
