"""Models quantized to 8-bit integers, beside ONNX Runtime."""
