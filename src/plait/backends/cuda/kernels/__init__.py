"""The generated kernels: what they compute, as terms, and how those are written in Triton."""
