"""The operators that gate one half of each row by SiLU of the other."""
