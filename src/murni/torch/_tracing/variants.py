"""Where an operator's meaning depends on more than its arguments: on PyTorch's release, or on a memory format.

A converted model runs without PyTorch, so its code names the variant by a keyword.
"""

from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true

# The share of the gradient that the first operand gets at a tie, since 2.14. Before, it got all.
_TIE_SLOPES = {
    **{f"aten.{name}.default": 0.0 for name in ("clamp", "clip", "clamp_min", "clamp_max")},
    **{f"aten.{name}.Tensor": 0.5 for name in ("clamp", "clip", "clamp_min", "clamp_max")},
    **{f"aten.{name}.default": 0.0 for name in ("margin_ranking_loss", "triplet_margin_loss")},
    **{f"aten.{name}.default": 0.5 for name in ("fmax", "fmin")},
}


def variant(name: str, first: Any) -> dict[str, Any]:
    """The keywords for Murni's function, given the operator's name and its first argument."""
    if name in _TIE_SLOPES and torch.__version__ >= "2.14":
        return {"tie_slope": _TIE_SLOPES[name]}
    is_nearest = name.startswith(("aten.upsample_nearest2d.", "aten.upsample_nearest3d."))
    return {"channels_last": True} if is_nearest and statically_known_true(first.stride(1) == 1) else {}
