"""A pass of the model beside the sampler's, which ends once some sites' attention is read."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, NamedTuple

import comfy.model_patcher
import comfy.samplers
from comfy.patcher_extension import WrappersMP, add_wrapper_with_key, copy_nested_dicts
from torch import Tensor
from torch.utils._pytree import tree_map_only

from ...guidance.maps import mean_map
from ..models.architecture import Architecture, Site, block_names
from ..models.families import family_of
from ..refusal import NoGradient
from ..state import Snapshot
from ..types import Cond, Executor, Options, Patcher
from .attending import Attention
from .calls import ModelCall
from .kernels import Backend
from .reaching import reachable, uncached
from .taps import Tap, tapped

KEY = "semantic_binding"  # of the pack's wrappers
# A step cache would answer from an earlier latent, and a compiled model would ignore the taps.
_LEFT_OUT = ("easycache", "forecast_cache", "torch.compile", KEY)

Call = dict[str, Any]  # the host's arguments for one model call
Taps = Callable[[ModelCall], Sequence[Tap]]


class Forward(NamedTuple):
    """The model with other nodes' patches, for one call that the host has prepared."""

    run: Callable[[Call], Any]
    snapshot: Callable[[], Snapshot]  # of those patches


class AllRead(BaseException):
    """Leaves the forward pass. Not an Exception, which some of the host's layers swallow."""


class Reader(Tap):
    """The attention of some sites during one forward pass."""

    def __init__(self, sites: Sequence[Site], stop: bool = True) -> None:
        """With `stop`, reading the last site raises AllRead."""
        self.reads, self._unread, self._stop = set(sites), list(sites), stop
        self._totals: dict[tuple[int, int], Tensor] = {}

    def read(self, attention: Attention, weights: Tensor) -> None:
        if attention.site not in self._unread:  # a checkpointed block runs twice
            return
        self._unread.remove(attention.site)
        self._totals[attention.layout.grid] = self._totals.get(attention.layout.grid, 0) + weights
        if self._stop and not self._unread:
            raise AllRead

    def misfit(self, site: Site, expected: str, found: str) -> None:
        raise NoGradient(
            f"it expected {expected} in {site.block} but found {found}",
            "Use a single-frame latent, and remove any node that merges or adds tokens.",
        )

    def mean(self) -> Tensor:
        """R-Bind's A, (B, h, w, T): the mean over heads and layers, in fp32."""
        if self._unread:
            raise NoGradient(
                f"it could not read the attention of {', '.join(block_names(self._unread))}, "
                "which another model patch skips or replaces",
                "Remove that patch, or choose other layers in R-Bind Settings.",
            )
        return mean_map(self._totals, len(self.reads))


class ReadingPass:
    """Runs the host's loaded model on one cond, up to the last site read.

    The host prepares each call as it does for sampling (area, mask, hooks, ControlNet), and
    `taps` gives those of the run's methods. Outside the cond's time range there is no result.
    """

    def __init__(
        self, patcher: Patcher, architecture: Architecture, sites: list[Site], taps: Taps
    ) -> None:
        self.patcher, self.architecture, self.sites, self._taps = patcher, architecture, sites, taps
        self._pads_left = family_of(patcher).pads_left

    def attention(self, cond: Cond, x: Tensor, sigma: Tensor, options: Options) -> Tensor | None:
        """R-Bind's A (B, h, w, T), over the cond's area."""
        found = []

        def read(forward: Forward, call: Call) -> Tensor:
            with self.reading(cond, forward, own_call(call, slice(None))) as attention:
                found.append(attention)
            return call["input"]

        self.through_host(cond, x, sigma, options, read)
        return found[0] if found else None

    def through_host(
        self,
        cond: Cond,
        x: Tensor,
        sigma: Tensor,
        options: Options,
        use: Callable[[Forward, Call], Tensor],
    ) -> Tensor:
        """The host takes what `use` returns for a prediction, and puts it in the cond's place."""
        options = comfy.model_patcher.create_model_options_clone(options)
        options.pop("multigpu_clones", None)
        for wrappers in options.get("transformer_options", {}).get("wrappers", {}).values():
            for key in _LEFT_OUT:
                wrappers.pop(key, None)
        other = options.get("model_function_wrapper")

        patches = (other, self.architecture.network, *self.patcher.object_patches.values())

        def wrapper(apply_model: Callable[..., Tensor], call: Call) -> Tensor:
            def plain(own: Call) -> Tensor:
                return apply_model(own["input"], own["timestep"], **own["c"])

            snapshot = partial(Snapshot, (call["c"]["transformer_options"], *patches), x.device)
            return use(Forward(partial(other, apply_model) if other else plain, snapshot), call)

        options["model_function_wrapper"], model = wrapper, self.patcher.model
        with Snapshot([options], x.device):  # for the wrappers around the call
            return comfy.samplers.calc_cond_batch(model, [[cond]], x, sigma, options)[0]

    @contextmanager
    def reading(
        self, cond: Cond, forward: Forward, call: Call, backend: Backend | None = None
    ) -> Iterator[Tensor]:
        """The attention. The taps stay for the length of the block, which may run layers again."""
        arguments = (call["input"], call["timestep"], call["c"], self._pads_left)
        own, reader = ModelCall(self.architecture, *arguments, is_aside=True), Reader(self.sites)
        add_wrapper_with_key(WrappersMP.APPLY_MODEL, KEY, self._every_block, own.options)
        add_wrapper_with_key(WrappersMP.DIFFUSION_MODEL, KEY, _no_prefetch, own.options)
        with forward.snapshot(), tapped(own, [*self._taps(own), reader], backend):
            with suppress(AllRead):
                forward.run(call)
            yield reader.mean()[..., -cond["cross_attn"].shape[1] if self._pads_left else 0 :]

    def _every_block(self, executor: Executor, *args: Any, **kwargs: Any) -> Any:
        options = args[5]
        options["enable_teacache"] = False  # which that pack's own wrapper has just set
        with reachable(self.architecture, options), uncached(self.architecture.network):
            return executor(*args, **kwargs)


def own_call(call: Call, rows: slice) -> Call:
    """A copy of a call, for some images of its batch. The model uses up ControlNet's lists."""
    batch, c = len(call["input"]), dict(call["c"])
    options = copy_nested_dicts(c.pop("transformer_options"))

    def take(x: Tensor) -> Tensor:
        return (x[rows] if x.shape[:1] == (batch,) else x).clone()

    own = tree_map_only(Tensor, take, call | {"c": c})
    own["c"]["transformer_options"] = options
    return own


def _no_prefetch(executor: Executor, *args: Any, **kwargs: Any) -> Any:
    """A pass that is left early must not leave the next block's weights pinned."""
    for value in (*args, *kwargs.values()):
        if isinstance(value, dict) and "prefetch_dynamic_vbars" in value:
            value["prefetch_dynamic_vbars"] = False
    return executor(*args, **kwargs)
