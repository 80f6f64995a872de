"""Turn a torch model into an ONNX graph: written by us for listed architectures, exported for the rest."""
