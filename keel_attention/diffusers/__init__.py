"""Keel in a diffusers pipeline or model.

diffusers' attention backends are a closed enum, and its older processors do not use them. So each attention module is
run with `scaled_dot_product_attention` replaced. Ulysses context parallelism calls that too, after its exchange.
"""

from .api import disable, enable

__all__ = ["disable", "enable"]
