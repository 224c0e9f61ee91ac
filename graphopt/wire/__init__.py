"""The two wire formats. They know nothing of MNN or ONNX."""
