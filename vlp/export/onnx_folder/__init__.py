"""The parts of an ONNX export: its graphs, its tokenizers, and the script that runs them."""
