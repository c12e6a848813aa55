"""Reading image-to-text attention during a forward pass."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any

from comfy.ldm.modules.attention import attention_pytorch
from torch import Tensor, nn

from ..errors import BindingError
from ..guidance.maps import cross_map, joint_map, mean_map, split_heads
from .layers import Attention

_OVERRIDE = "optimized_attention_override"


class _AllRead(BaseException):
    """Leaves the forward pass. Not an Exception, which some of the host's layers swallow."""


class Capture:
    """The attention of the chosen blocks during one forward pass."""

    def __init__(
        self, network: nn.Module, attention: Attention, blocks: dict[str, Any], tokens: int
    ) -> None:
        self._network: Any = network
        self._attention = attention
        self._blocks = blocks
        self._tokens = tokens
        self._unread: list[str] = []
        self._count = 0
        self._totals: dict[tuple[int, int], Tensor] = {}
        self._grid = (0, 0)
        self._query = Tensor()
        self._joint_block: str | None = None
        self._stop = True

    @contextmanager
    def reading(self, options: dict[str, Any], stop: bool = True) -> Iterator[None]:
        """Read a forward pass that is given `options`, the caller's own transformer options.

        With `stop`, the pass ends after the last chosen layer.
        """
        self._stop = stop
        options[_OVERRIDE] = partial(self._attend, options.get(_OVERRIDE))
        with ExitStack() as stack, suppress(_AllRead):
            hook = self._hook_joint if self._attention == "joint" else self._hook_cross
            for handle in hook():
                stack.enter_context(handle)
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

    def _hook_cross(self) -> Iterator[Any]:
        # The projections run even where another pack has replaced the attention itself.
        for name, block in self._blocks.items():
            yield block.register_forward_pre_hook(lambda _, args: self._set_grid(args[0]))
            for depth, transformer in enumerate(block.transformer_blocks):
                layer, cross = f"{name}.{depth}", transformer.attn2
                self._unread.append(layer)
                yield cross.to_q.register_forward_hook(self._keep_query)
                yield cross.to_k.register_forward_hook(partial(self._on_keys, layer, cross.heads))

    def _hook_joint(self) -> Iterator[Any]:
        patches = self._network.x_embedder.proj
        yield patches.register_forward_hook(lambda _, __, out: self._set_grid(out))
        for name, block in self._blocks.items():
            self._unread.append(name)
            yield block.register_forward_pre_hook(partial(self._enter_joint, name))

    def _set_grid(self, features: Tensor) -> None:
        self._grid = (features.shape[-2], features.shape[-1])

    def _keep_query(self, _module: nn.Module, _args: Any, q: Tensor) -> None:
        self._query = q

    def _enter_joint(self, name: str, *_: Any) -> None:
        self._joint_block = name

    def _on_keys(self, layer: str, heads: int, _module: nn.Module, _args: Any, k: Tensor) -> None:
        self._add(layer, cross_map(split_heads(self._query, heads), split_heads(k, heads)))

    def _attend(
        self,
        other: Callable[..., Tensor] | None,
        _backend: Callable[..., Tensor],
        q: Tensor,
        k: Tensor,
        *args: Any,
        **kwargs: Any,
    ) -> Tensor:
        """Read a joint block's first attention, then attend with a back end that has a backward."""
        layer, self._joint_block = self._joint_block, None
        if layer is not None:
            heads = kwargs["heads"]
            self._add(layer, joint_map(split_heads(q, heads), split_heads(k, heads), self._tokens))
        if other is not None:
            out = other(attention_pytorch, q, k, *args, **kwargs)
            if out.requires_grad or not q.requires_grad:
                return out
        return attention_pytorch(q, k, *args, **kwargs)

    def _add(self, layer: str, attention: Tensor) -> None:
        expected = (self._grid[0] * self._grid[1], self._tokens)
        if attention.shape[1:] != expected:
            raise BindingError(
                f"R-Bind expected {expected[0]} image positions and {expected[1]} text tokens in "
                f"{layer} but found {attention.shape[1]} and {attention.shape[2]}. Remove the "
                "model patch that merges or adds tokens."
            )
        if layer not in self._unread:
            return
        self._unread.remove(layer)
        self._count += 1
        self._totals[self._grid] = self._totals.get(self._grid, 0) + attention
        if self._stop and not self._unread:
            raise _AllRead
