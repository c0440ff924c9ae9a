"""Distributing a model: as a published directory with its card, or as an ONNX file."""
