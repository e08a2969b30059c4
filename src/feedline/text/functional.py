"""The names of `torchtext.functional`."""

from feedline.text._functional import add_token, str_to_int, to_tensor, truncate

__all__ = ["add_token", "str_to_int", "to_tensor", "truncate"]
