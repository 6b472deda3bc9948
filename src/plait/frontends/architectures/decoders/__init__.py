"""Language models: one decoder, which GGUF or safetensors configure and fill."""
