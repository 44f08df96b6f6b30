"""One operator at a time, beside ONNX Runtime and beside the rate of a plain copy."""
