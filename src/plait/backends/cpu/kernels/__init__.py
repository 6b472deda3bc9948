"""Kernels, in the DSL.

Each takes a `Kernel`, views of its result and its inputs, and its settings by keyword. Their
shapes have been fixed: a kernel's docstring says what it expects, and it changes none of them.
"""
