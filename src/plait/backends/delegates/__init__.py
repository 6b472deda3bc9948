"""The backends that export a cluster to ONNX, and hand it to another runtime."""
