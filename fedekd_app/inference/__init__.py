"""A finished model: its folder, its encoder, prediction, evaluation and ONNX."""
