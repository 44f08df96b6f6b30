"""Published models of many kinds, each timed beside ONNX Runtime."""
