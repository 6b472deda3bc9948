"""The importer of PyTorch's ATen graphs. Importing this package imports torch."""
