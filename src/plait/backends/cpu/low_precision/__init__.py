"""Rewrites int8 and bfloat16 MatMuls and convolutions into the ops that the GEMM runs."""
