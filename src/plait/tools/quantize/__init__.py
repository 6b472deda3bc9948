"""Static int8 quantisation: calibrate, compare with the float model, and write QDQ ONNX."""
