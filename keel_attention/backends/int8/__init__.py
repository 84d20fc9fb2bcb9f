"""Keel's INT8 kernels."""
