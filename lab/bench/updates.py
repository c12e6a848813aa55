"""Timing single steps and R-Bind updates inside the real sampler, on random weights."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any
from unittest import mock

import comfy.samplers
import nodes as host_nodes
import torch
from comfy.ldm.modules import attention

from ...binding.guidance.presets import PRESETS, Settings
from ...binding.guidance.targets import Relation, Targets, Word
from ...binding.host.attention import reading
from ...binding.host.sampling.joining import conditioning_with
from ...binding.host.text.conditioning import KEY, Bindings
from ...binding.host.text.phrases import Alone
from ...binding.methods.rbind import RBind, with_rbind
from ...binding.methods.structure import PreparedPhrases, StructureRequest
from ...binding.spec import Spec
from .scenes import MODELS
from .timing import Times, timed


@dataclass(frozen=True)
class Case:
    model: str = "SD1.5"
    side: int = 512
    batch: int = 1
    entities: int = 2
    chunks: int = 1


class Contenders:
    """Each method samples one step at cfg 7.5, and adds to `times`."""

    def __init__(self, model: Any, case: Case) -> None:
        self.times = Times(list)
        self._model, self._case = model, case
        _, _, width, pooled, length, _ = MODELS[case.model]
        self._text, self._negative = torch.randn(2, 1, length(75 * case.chunks), width)
        self._extra = {"pooled_output": torch.randn(1, pooled)}
        words = [(Word(f"word{i}", (i + 1,)),) for i in range(2 * case.entities + 1)]
        nouns, looks = tuple(words[1::2]), tuple(enumerate(words[:-1:2]))
        self._targets = Targets(nouns, looks, (Relation(0, words[-1], 1),))

    def guided(self, candidates: int = 1) -> None:
        """A plain `step`, and the `update` before it, with the default layers."""
        settings = Settings(updates=1, candidates=candidates)
        preset = replace(PRESETS["paper"], paper_layers=False)
        score = timed(self.times, "candidate", reading.ReadingPass.attention)
        with (
            mock.patch.object(RBind, "move", timed(self.times, "update", RBind.move)),
            mock.patch.object(reading.ReadingPass, "attention", score),
        ):
            self._sample("step", with_rbind(self._model, preset, 1.0, settings))

    def uncut(self) -> None:
        """The same update, after a whole forward pass."""
        with (
            mock.patch.object(RBind, "move", timed(self.times, "uncut", RBind.move)),
            mock.patch.object(reading, "Reader", partial(reading.Reader, stop=False)),
        ):
            self._sample(
                "step", with_rbind(self._model, PRESETS["paper"], 1.0, Settings(updates=1))
            )

    def unfused(self) -> None:
        """A plain step with the attention that the host picks by itself on a CPU."""
        with mock.patch.object(attention, "optimized_attention", attention.attention_sub_quad):
            self._sample("unfused_step", self._model)

    def structure(self, mode: str) -> None:
        texts = [[torch.randn_like(self._text), {}] for _ in range(2)]
        places = [[(slice(None), slice(1, 3), [at, at + 1])] for at in (1, 3)]
        self._sample(mode, self._model, PreparedPhrases(Alone(texts, places), mode, 1.0))

    @torch.inference_mode()
    def _sample(self, name: str, model: Any, structure: PreparedPhrases | None = None) -> None:
        bindings = Bindings(Spec(""), self._targets, (), self._text, "")
        request = StructureRequest()
        positive = [[self._text, self._extra | {KEY: (bindings.carrying(request, structure),)}]]
        positive = conditioning_with(positive, request) if structure else positive
        side, guider = self._case.side // 8, comfy.samplers.CFGGuider
        empty = {"samples": torch.zeros(self._case.batch, 4, side, side)}
        with mock.patch.object(
            guider, "predict_noise", timed(self.times, name, guider.predict_noise)
        ):
            host_nodes.KSampler().sample(
                model,
                0,
                1,
                7.5,
                "euler",
                "normal",
                positive,
                [[self._negative, self._extra]],
                empty,
            )
