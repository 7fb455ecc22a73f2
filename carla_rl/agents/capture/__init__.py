"""Captures an update once and repeats it without its Python: as a CUDA graph, or on a CPU as a trace of operators."""
