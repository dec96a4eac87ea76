"""Operators written in terms of others, on lazy tensors of known shape: where torch_xla's kernel is wrong, or slow."""

from xla_backend.lazy.rules import attention, convolution, indexing, pointwise, pooling, products, reductions, shapes
from xla_backend.lazy.rules.context import RULES

__all__ = ["RULES", "attention", "convolution", "indexing", "pointwise", "pooling", "products", "reductions", "shapes"]
