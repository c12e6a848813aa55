"""Names for the host's objects, which come without types."""

from typing import Any, TypeAlias

Patcher: TypeAlias = Any  # what a MODEL wire carries
Clip: TypeAlias = Any  # what a CLIP wire carries
Guider: TypeAlias = Any  # a CFGGuider: a model and its lists of conds
Executor: TypeAlias = Any  # calls the next wrapper

Conditioning = list[list[Any]]  # pairs of a tensor (1, T, C) and a dict
Cond = dict[str, Any]  # one such pair, as a guider holds it
Options = dict[str, Any]  # model options, or the transformer options inside them
