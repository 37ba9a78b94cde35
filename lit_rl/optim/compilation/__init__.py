"""Tracing a function of tensors, and compiling it with Inductor."""
