"""The TFLite importer. It needs neither LiteRT nor TensorFlow."""
