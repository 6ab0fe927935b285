"""The operators that make a matmul's quantized inputs."""
