"""Runs generated CUDA code on the CPU. This is test equipment: it tells nothing about speed."""
