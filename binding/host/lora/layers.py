"""What LoRAs add to a layer's output, weighted by position. No weight of the model is touched.

Shapes: B batch, L LoRAs, R the ranks of a layer's LoRAs together, C channels.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils._pytree import tree_map_only
from torch.utils.checkpoint import checkpoint

from ...errors import BindingError
from ..models.architecture import compute_dtype
from ..swap import swapped
from .files import LoraFile, weight_of
from .positions import READS_REFERENCES

_PREFIX = "diffusion_model."
# Where each of the host's adapters that only add to a weight keeps a DoRA's scale.
_DORA_SCALE = {"lora": 4, "loha": 7, "lokr": 8}
_KINDS = {"oft": "an OFT", "boft": "a BOFT", "glora": "a GLoRA"}

_Stretch = tuple[int, int]  # of channels: start and length


class Weights(Protocol):
    def __call__(self, layer: str, shape: torch.Size, loras: tuple[int, ...]) -> Tensor:
        """How much each of these LoRAs counts, for an output (*shape, C). It broadcasts to that."""


class _Term(NamedTuple):
    """One LoRA's addition to one layer: of low rank, or any function of the input."""

    lora: int
    down: Tensor | None = None
    up: Tensor | None = None
    whole: Callable[[Any, Tensor], Tensor] | None = None


class _Addition:
    """The terms for one stretch of a layer. Those of low rank are computed as one."""

    def __init__(self, inputs: _Stretch | None, outputs: _Stretch, terms: list[_Term]) -> None:
        self._inputs, self._outputs = inputs, outputs
        self._wholes = [(term.lora, term.whole) for term in terms if term.whole]
        low = [(t.lora, t.down, t.up) for t in terms if t.down is not None and t.up is not None]
        self._owners = tuple(lora for lora, down, _ in low for _ in range(len(down)))
        if low:
            self._down = torch.cat([down for _, down, _ in low])
            self._up = torch.cat([up.T for _, _, up in low])

    def add(self, layer: Any, x: Tensor, out: Tensor, weights: Callable[..., Tensor]) -> None:
        """`out` has its channels last."""
        if self._inputs:
            x = x.narrow(1 if isinstance(layer, nn.Conv2d) else -1, *self._inputs)
        if self._outputs[1] < out.shape[-1]:
            out = out.narrow(-1, *self._outputs)
        if self._owners:
            hidden = _apply(layer, x, self._down.to(x)) * weights(self._owners).to(x)
            if isinstance(layer, nn.Conv2d):
                out += hidden @ self._up.to(x)
            else:
                out.view(-1, out.shape[-1]).addmm_(hidden.flatten(0, -2), self._up.to(x))
        for lora, whole in self._wholes:
            # A backward pass would keep every layer's dense difference.
            run = partial(checkpoint, whole, use_reentrant=False) if x.requires_grad else whole
            out.addcmul_(run(layer, x), weights((lora,)).to(x))


class Additions:
    """Some LoRAs, matched with a loaded model's layers, for the length of a run."""

    def __init__(
        self, model: Any, loras: Sequence[tuple[LoraFile, float]], device: torch.device
    ) -> None:
        self.layers: list[set[str]] = []  # per LoRA
        self.unused: list[int] = []  # per LoRA, the tensors of its file that match nothing
        self.ran: set[str] = set()
        self.without_positions: set[str] = set()
        found: dict[tuple[str, _Stretch | None, _Stretch], list[_Term]] = defaultdict(list)
        self._additions: dict[str, list[_Addition]] = defaultdict(list)
        with torch.inference_mode(False):  # R-Bind's gradient passes through these tensors
            for number, (file, strength) in enumerate(loras):
                patches, rest = file.for_model(model)
                if file.tensors and not patches:
                    raise _misfit(file, model, "none of its layers is in this one")
                for target, adapter in patches.items():
                    place, term = _match(file, model, target, adapter, strength, device)
                    found[place].append(term._replace(lora=number))
                self.layers.append({_layer_of(target) for target in patches})
                self.unused.append(len(rest.tensors))
            while found:
                (name, inputs, outputs), terms = found.popitem()
                self._additions[name].append(_Addition(inputs, outputs, terms))

    def missed(self, lora: int) -> set[str]:
        """Its layers that have not run. Those for reference images need not."""
        return {name for name in self.layers[lora] - self.ran if not READS_REFERENCES.search(name)}

    @contextmanager
    def added(self, network: nn.Module, weights: Weights) -> Iterator[None]:
        with ExitStack() as stack:
            for name, layer in network.named_modules():
                if name in self._additions:
                    hook = partial(self._add, name, weights)
                    stack.enter_context(layer.register_forward_hook(hook))
                    # The host would fuse a quantized layer with its activation, and not call it.
                    stack.enter_context(swapped(vars(layer), "comfy_force_forward", True))
            yield

    def _add(self, name: str, weights: Weights, layer: Any, args: Any, out: Tensor) -> Tensor:
        self.ran.add(name)
        is_conv, out = isinstance(layer, nn.Conv2d), out.clone() if out.requires_grad else out
        last = out.movedim(1, -1) if is_conv else (out := out.contiguous())
        for addition in self._additions[name]:
            addition.add(layer, args[0].to(out), last, partial(weights, name, last.shape[:-1]))
        return out


def _match(
    file: LoraFile, model: Any, target: Any, adapter: Any, strength: float, device: torch.device
) -> tuple[tuple[str, _Stretch | None, _Stretch], _Term]:
    """One of the host's patches: where it belongs, and what it adds there."""
    kind, name = getattr(adapter, "name", ""), _layer_of(target)
    if kind not in _DORA_SCALE:
        raise _unsupported(file, _KINDS.get(kind, "a file that changes whole weights"))
    if adapter.weights[_DORA_SCALE[kind]] is not None:
        raise _unsupported(file, "a DoRA")
    layer = model.diffusion_model.get_submodule(name)
    if isinstance(layer, nn.Conv2d):
        shape = [layer.out_channels, layer.in_channels // layer.groups, *layer.kernel_size]
    elif hasattr(layer, "in_features"):
        shape = [layer.out_features, layer.in_features]
    else:
        raise _unsupported(file, f"a LoRA for a {type(layer).__name__} layer, {name}")
    _, offset, reorder = (*((target,) if isinstance(target, str) else target), None, None)[:3]
    stretches: list[Any] = [(0, shape[0]), None]
    if offset:
        axis, start, length = offset
        if start + length > shape[axis]:
            raise _misfit(file, model, f"{name} has another size in this one")
        stretches[axis], shape[axis] = (start, length), length
    dtype, reorder = compute_dtype(model), reorder or (lambda rows: rows)
    weights = tree_map_only(Tensor, lambda x: x.to(device, dtype, copy=True), adapter.weights)
    place = (name, stretches[1], stretches[0])
    if kind == "lora" and weights[3] is None and getattr(layer, "groups", 1) == 1:
        up, down, alpha = weights[0].flatten(1), weights[1].flatten(1), weights[2]
        if (len(up), up.shape[1], down.shape[1]) != (
            shape[0],
            len(down),
            torch.Size(shape[1:]).numel(),
        ):
            raise _misfit(file, model, f"{name} has another size in this one")
        scale = strength * (1 if alpha is None else alpha / len(down))
        return place, _Term(0, down.view(-1, *shape[1:]), reorder(up * scale))
    adapter = type(adapter)(adapter.loaded_keys, weights)

    def difference() -> Tensor | None:
        made: list[Tensor] = []  # the host logs a wrong size, and goes on without calling `keep`

        def keep(rows: Tensor) -> int:
            made.append(reorder(rows))
            return 0

        blank = torch.empty(shape, dtype=dtype, device=device)
        adapter.calculate_weight(blank, name, strength, 1.0, None, keep, dtype)
        return made[0] if made else None

    if difference() is None:
        raise _misfit(file, model, f"{name} has another size in this one")
    if kind == "lokr" and len(shape) == 2 and hasattr(adapter, "h") and len(target) != 3:
        if weights[0] is not None and weights[1] is not None:  # `h` would divide alpha by itself
            adapter.weights = (*weights[:2], None, *weights[3:])
        adapter.multiplier = strength
        return place, _Term(0, whole=lambda _, x: adapter.h(x, None))
    return place, _Term(0, whole=lambda layer, x: _apply(layer, x, difference()))


def _apply(layer: Any, x: Tensor, weight: Any) -> Tensor:
    """The layer's operation with another weight. The result has its channels last."""
    if isinstance(layer, nn.Conv2d):
        return layer._conv_forward(x, weight, None).movedim(1, -1)
    return F.linear(x, weight)


def _layer_of(target: Any) -> str:
    return weight_of(target).removeprefix(_PREFIX).rpartition(".")[0]


def _misfit(file: LoraFile, model: Any, why: str) -> BindingError:
    return BindingError(
        f"{file.name} is a LoRA for another model: {why}, which is of the kind "
        f"{type(model.model_config).__name__}. In Subject Options, choose one made for it."
    )


def _unsupported(file: LoraFile, what: str) -> BindingError:
    return BindingError(
        f"{file.name} is {what}, which cannot be kept to one subject. Subject Options takes LoRA, "
        "LoCon, LoHa and LoKr files. Load LoRA can apply this one to the whole picture."
    )
