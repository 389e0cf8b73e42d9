"""Pointwise convolutions as one library GEMM."""
