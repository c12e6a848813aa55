"""Names for the host's objects, which come without types."""

from typing import Any

type Patcher = Any  # what a MODEL wire carries
type Clip = Any  # what a CLIP wire carries
type Guider = Any  # a CFGGuider: a model and its lists of conds
type Executor = Any  # calls the next wrapper

Conditioning = list[list[Any]]  # pairs of a tensor (1, T, C) and a dict
Cond = dict[str, Any]  # one such pair, as a guider holds it
Options = dict[str, Any]  # model options, or the transformer options inside them
