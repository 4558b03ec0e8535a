"""Measurements of torch_cudagraph_ext. docs/contributing.md lists the commands."""
