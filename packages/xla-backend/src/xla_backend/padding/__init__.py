"""Buckets: one executable for many sizes, by padding the inputs and masking the padding where it would be read."""

from xla_backend.padding.padded_call import PaddedCall
from xla_backend.padding.padder import Padder
from xla_backend.padding.site import Unpaddable

__all__ = ["PaddedCall", "Padder", "Unpaddable"]
