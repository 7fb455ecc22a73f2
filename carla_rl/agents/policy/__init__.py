"""A policy as it is stored and run: its spec, its observation history, exploration and ONNX export."""
