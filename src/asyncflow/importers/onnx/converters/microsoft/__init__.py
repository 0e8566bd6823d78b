"""The `com.microsoft` domain: what ONNX Runtime's optimisers and quantisers leave in files."""
