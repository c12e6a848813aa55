"""Taps: reading or changing the attention at some of a network's sites."""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any

from comfy.cli_args import args as host_arguments
from torch import Tensor

from ...guidance.maps import additive, merge_heads, split_heads
from ..models.architecture import Site
from ..swap import swapped
from ..types import Options
from .attending import Attention, Stock, cross, joint
from .calls import ModelCall
from .couple import coupled, own_rows
from .kernels import OVERRIDE, Backend, Kernels
from .seamless import routed


class Tap:
    """Takes part in one model call. A subclass overrides what it needs."""

    changes: Collection[Site] = ()
    reads: Collection[Site] = ()
    values: Tensor | None = None  # (B, T, C), added to the text that cross-attention's values read

    def installed(self) -> AbstractContextManager[object]:
        """Whatever else the tap puts on the network, for the length of the call."""
        return nullcontext()

    def change(self, attention: Attention) -> Attention:
        return attention

    def read(self, attention: Attention, weights: Tensor) -> None:
        """`weights` (B, I, T) is the image-to-text part of the softmax, as a mean over heads."""

    def misfit(self, site: Site, expected: str, found: str) -> None:
        """Another patch has changed the site's tokens or batch, so it is left as it is."""


@contextmanager
def tapped(call: ModelCall, taps: Sequence[Tap], backend: Backend | None = None) -> Iterator[None]:
    """Tap the model while it runs with `call.options`, which must be the caller's own copy.

    A `backend` takes the place of the host's in every attention.
    """
    options, tapping = call.options, _Tapping(call, taps, backend)
    if changes := [tap.values for tap in taps if tap.values is not None]:
        patches = options.setdefault("patches", {}).setdefault("attn2_patch", [])
        patches.insert(0, lambda x, text, *_: (x, text, sum((c.to(text) for c in changes), text)))
    sites = {site for tap in taps for site in (*tap.changes, *tap.reads)}
    with ExitStack() as stack:
        stack.callback(vars(tapping).clear)  # it and the options hold each other, and tensors
        # The host would replay a block's recorded allocations, or the whole block without its
        # taps. Taps keep tensors from block to block, and may leave the model half way.
        stack.enter_context(swapped(vars(host_arguments), "disable_comfy_compiler", True))
        if sites and not backend and OVERRIDE not in options:
            for module, kernel in call.architecture.chosen_kernels:
                prefer = partial(tapping.prefer, kernel, module.forward)
                stack.enter_context(swapped(vars(module), "forward", prefer))
        if sites or backend:
            options[OVERRIDE] = tapping.override
            stack.enter_context(routed(options, tapping.seamless))
        for tap in taps:
            stack.enter_context(tap.installed())
        for site in sites:
            if (other := call.architecture.replaced(site, options)) is not None:
                call.architecture.replace(site, options, partial(tapping.around, site, other))
            else:
                enter = partial(tapping.enter, site, site.module.forward)
                stack.enter_context(swapped(vars(site.module), "forward", enter))
        yield


class _Tapping:
    def __init__(self, call: ModelCall, taps: Sequence[Tap], backend: Backend | None) -> None:
        self._call, self._taps, self._backend = call, taps, backend
        self._other = call.options.get(OVERRIDE)
        self._site: Site | None = None
        self._preferred: Backend | None = None

    def enter(self, site: Site, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        self._site = site
        return forward(*args, **kwargs)

    def prefer(self, kernel: Backend, forward: Backend, /, *args: Any, **kwargs: Any) -> Any:
        """The host does not tell an override which kernel the checkpoint has chosen."""
        with swapped(vars(self), "_preferred", kernel):
            return forward(*args, **kwargs)

    def override(self, backend: Backend, *args: Any, **kwargs: Any) -> Tensor:
        """The host calls this for every attention that does not wrap around the edges."""
        if self._site is None and self._preferred:
            return self._preferred(*args, **kwargs)
        return self._route(self._other, backend, *args, **kwargs)

    def seamless(self, wrapping: Backend, backend: Backend, *args: Any, **kwargs: Any) -> Tensor:
        return self._route(partial(wrapping, self._other), backend, *args, **kwargs)

    def _route(
        self, other: Backend | None, backend: Backend, q: Tensor, *args: Any, **kwargs: Any
    ) -> Tensor:
        site, self._site = self._site, None
        kernels = Kernels(self._backend or backend, other, kwargs)
        if site is not None and self._call.architecture.is_prelude(self._call.inputs, args[0]):
            site, self._site = None, site
        if site is None:
            return kernels.stock(q, *args, **kwargs)
        k, v, heads, *rest = args if len(args) > 2 else (*args, kwargs.pop("heads"))
        is_split, mask = kwargs.get("skip_reshape"), rest[0] if rest else kwargs.get("mask")
        stays_split = kwargs.pop("skip_output_reshape", False)

        def stock(*qkv: Tensor) -> Tensor:
            return kernels.stock(
                *(qkv if is_split else map(merge_heads, qkv)), heads, *rest, **kwargs
            )

        width = q.shape[-1] if is_split else q.shape[-1] // heads
        qkv = [x if is_split else split_heads(x, width) for x in (q, k, v)]
        options = kwargs["transformer_options"]
        out = self._attend(site, qkv, additive(mask, q.dtype), options, kernels, stock)
        return split_heads(out, width) if stays_split else out

    def around(
        self, site: Site, other: Any, q: Tensor, k: Tensor, v: Tensor, options: Options
    ) -> Tensor:
        """For a site whose attention another pack has replaced."""

        def stock(*qkv: Tensor) -> Tensor:
            return other(*map(merge_heads, qkv), options)

        kernels = Kernels(self._backend, other, {"attn_precision": options["attn_precision"]})
        qkv = [split_heads(x, options["dim_head"]) for x in (q, k, v)]
        return self._attend(site, qkv, None, options, kernels, stock)

    def _attend(
        self,
        site: Site,
        qkv: list[Tensor],
        mask: Tensor | None,
        options: Options,
        kernels: Kernels,
        stock: Stock,
    ) -> Tensor:
        (q, k, v), inputs = qkv, self._call.inputs
        if mask is None and (own := own_rows(self._call, len(q), k.shape[2])):
            rest = (mask, options, kernels, stock)
            return coupled(*own, qkv, stock, lambda part: self._attend(site, part, *rest))
        layout = self._call.architecture.layout(inputs, options)
        changers = [tap for tap in self._taps if site in tap.changes]
        readers = [tap for tap in self._taps if site in tap.reads]
        is_paired = not layout.joint_length and 2 * k.shape[2] == layout.tokens
        if is_paired := is_paired and self._call.is_paired:  # doubled keys give the same output
            k, v = k.repeat_interleave(2, 2), v.repeat_interleave(2, 2)
        if len(q) != inputs.batch or not layout.holds(q.shape[2], k.shape[2]):
            sizes = "{} x {} tokens in a batch of {}".format
            found = sizes(q.shape[2], k.shape[2], len(q))
            for tap in (*changers, *readers):
                tap.misfit(site, sizes(*layout.lengths, inputs.batch), found)
            return stock(q, k, v)
        if (group := q.shape[1] // k.shape[1]) > 1:  # grouped queries
            k, v = k.repeat_interleave(group, 1), v.repeat_interleave(group, 1)
        attention = Attention(site, layout, q, k, v, mask, is_paired=is_paired)
        for tap in changers:
            attention = tap.change(attention)

        def read(weights: Tensor) -> None:
            for tap in readers:
                tap.read(attention, weights)

        compute = joint if layout.joint_length else cross
        return compute(attention, read if readers else None, kernels, stock)
