"""Reading image-to-text attention during a forward pass."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from comfy.ldm.modules.attention import attention_pytorch
from torch import Tensor, nn

from ..errors import BindingError
from ..guidance.maps import cross_map, joint_attention, mean_map, split_heads
from .foreign import OVERRIDE, ChainedAttention
from .layers import patch_size
from .swap import swapped


class AllRead(BaseException):
    """Leaves the forward pass. Not an Exception, which some of the host's layers swallow."""


class Capture:
    """The attention of the chosen blocks during one forward pass."""

    def __init__(self, blocks: dict[str, Any], tokens: int, stop: bool = True) -> None:
        """With `stop`, reading the last layer raises AllRead."""
        self._blocks, self._tokens, self._stop = blocks, tokens, stop
        self._unread: list[str] = []
        self._count = 0
        self._totals: dict[tuple[int, int], Tensor] = {}
        self._grid = (0, 0)
        self._chained: ChainedAttention | None = None

    @contextmanager
    def reading(self, options: dict[str, Any], chained: ChainedAttention | None) -> Iterator[None]:
        """Read a forward pass that is given `options`, the caller's own transformer options."""
        self._chained = chained
        options[OVERRIDE] = self._attend
        with ExitStack() as stack:
            for hook in self._hooks():
                stack.enter_context(hook)
            yield

    def mean(self) -> Tensor:
        """R-Bind's A, (B, h, w, T): the mean over heads and layers, in fp32."""
        if self._unread:
            raise BindingError(
                f"R-Bind could not read the attention of {', '.join(self._unread)}: another "
                "model patch skips or replaces it. Remove that patch, or choose other layers in "
                "R-Bind Settings."
            )
        return mean_map(self._totals, self._count)

    def _hooks(self) -> Iterator[Any]:
        raise NotImplementedError

    def _attend(self, _backend: Any, *args: Any, **kwargs: Any) -> Tensor:
        """Attend with a back end that has a backward."""
        out = self._chained(*args, **kwargs) if self._chained else None
        return attention_pytorch(*args, **kwargs) if out is None else out

    def _add(self, layer: str, attention: Tensor) -> None:
        if layer not in self._unread:  # a checkpointed block runs twice
            return
        self._check(layer, attention.shape[1] + attention.shape[2], self._positions + self._tokens)
        self._unread.remove(layer)
        self._count += 1
        self._totals[self._grid] = self._totals.get(self._grid, 0) + attention
        if self._stop and not self._unread:
            raise AllRead

    @property
    def _positions(self) -> int:
        return self._grid[0] * self._grid[1]

    def _check(self, layer: str, found: int, expected: int) -> None:
        if found != expected:
            raise BindingError(
                f"R-Bind expected {expected} image and text tokens in {layer} but found {found}. "
                "Use a single-frame latent, and remove any node that merges or adds tokens."
            )


class CrossCapture(Capture):
    """For a UNet. The projections run even where another pack has replaced the attention."""

    def _hooks(self) -> Iterator[Any]:
        for name, block in self._blocks.items():
            yield block.register_forward_pre_hook(self._set_grid)
            for depth, transformer in enumerate(block.transformer_blocks):
                layer, cross = f"{name}.{depth}", transformer.attn2
                self._unread.append(layer)
                yield cross.to_q.register_forward_hook(self._keep_query)
                yield cross.to_k.register_forward_hook(partial(self._on_keys, layer, cross.heads))

    def _set_grid(self, _module: nn.Module, args: Any) -> None:
        self._grid = (args[0].shape[-2], args[0].shape[-1])

    def _keep_query(self, _module: nn.Module, _args: Any, q: Tensor) -> None:
        self._query = q

    def _on_keys(self, layer: str, heads: int, _module: nn.Module, _args: Any, k: Tensor) -> None:
        k = k[: len(self._query)]  # StructureDiffusion's other keys follow the full prompt's
        self._add(layer, cross_map(split_heads(self._query, heads), split_heads(k, heads)))


class JointCapture(Capture):
    """For a transformer whose sequence is the text, the image, then any reference images."""

    def __init__(
        self, network: Any, blocks: dict[str, Any], x: Tensor, c: dict[str, Any], stop: bool = True
    ) -> None:
        super().__init__(blocks, c["c_crossattn"].shape[1], stop)
        patch = patch_size(network)
        self._grid = (-(-x.shape[-2] // patch), -(-x.shape[-1] // patch))
        multiple = getattr(network, "pad_tokens_multiple", None) or 1  # Z-Image pads both parts
        self._start, image = (n + -n % multiple for n in (self._tokens, self._positions))
        self._length = self._start + image
        self._has_references = multiple == 1 and bool(c.get("ref_latents"))
        self._block: str | None = None

    def _hooks(self) -> Iterator[Any]:
        for name, block in self._blocks.items():
            self._unread.append(name)
            yield swapped(vars(block), "forward", partial(self._enter, name, block.forward))

    def _enter(self, name: str, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        self._block = name
        return forward(*args, **kwargs)

    def _attend(self, _backend: Any, *args: Any, **kwargs: Any) -> Tensor:
        """A block's first attention is the joint one."""
        layer, self._block = self._block, None
        if layer is None:
            return super()._attend(_backend, *args, **kwargs)
        given = dict(zip(("q", "k", "v", "heads", "mask"), args, strict=False)) | kwargs
        q, k, v = (
            given[name] if given.get("skip_reshape") else split_heads(given[name], given["heads"])
            for name in "qkv"
        )
        found = min(k.shape[2], self._length) if self._has_references else k.shape[2]
        self._check(layer, found, self._length)
        image = slice(self._start, self._start + self._positions)
        out, attention = joint_attention(q, k, v, given.get("mask"), image, self._tokens)
        self._add(layer, attention)
        other = self._chained(*args, **kwargs) if self._chained else None
        return out.transpose(1, 2).flatten(2) if other is None else other
