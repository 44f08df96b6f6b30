"""The small core that ONNX operators lower to: lazy tensors with symbolic shapes."""
