"""The guidance of one sampling run: the choice of noise, and R-Bind's Algorithm 1."""

from typing import Any

import torch
from torch import Tensor

from ..guidance.noise import best_noise
from ..guidance.presets import Plan
from ..guidance.report import Report
from ..guidance.targets import Targets
from .gradient import Cond, CutPass


class Run:
    def __init__(
        self,
        plan: Plan,
        sampling: Any,
        cut: CutPass,
        bound: list[tuple[Cond, Targets]],
        updates: dict[int, int],
    ) -> None:
        """`updates` gives their number for each guided step."""
        self._plan, self._sampling, self._cut, self._updates = plan, sampling, cut, updates
        self.candidates = plan.noise_candidates(updates)
        self._bound = [(cond, plan.objective(targets)) for cond, targets in bound]
        self._described = [line for _, targets in bound for line in targets.describe()]
        self._done: list[tuple[int, Tensor, Tensor]] = []  # step, losses (B, n), finite (B,)
        self._notes: list[str] = []
        self._idle = 0  # steps that ended early, with nothing left to move

    def choose_noise(self, noise: Tensor, sigma: Tensor, is_full: bool, options: Any) -> Tensor:
        """For a run on an empty latent. `is_full` says that it starts at the model's top sigma."""

        def score(candidate: Tensor) -> Tensor:
            x = self._sampling.noise_scaling(sigma, candidate, torch.zeros_like(noise), is_full)
            total = torch.zeros(len(noise), device=noise.device)
            for cond, objective in self._bound:
                attention = self._cut.attention(cond, x, sigma.expand(len(x)), options)
                if attention is not None:
                    total += objective(attention)[0]
            return total

        chosen, numbers = best_noise(noise, self.candidates, score)
        listed = ", ".join(str(number + 1) for number in numbers)
        self._notes.append(f"Start noise: {listed} of {self.candidates} (1 is the seed's own).")
        return chosen

    def guide(self, step: int, x: Tensor, sigma: Tensor, call: dict[str, Any]) -> None:
        """Algorithm 1, lines 6 to 11."""
        input_scale = self._sampling.calculate_input(sigma[0], torch.ones_like(sigma[0]))
        for _ in range(self._updates.get(step, 0)):
            passes = (self._cut.gradient(*b, x, sigma, call["model_options"]) for b in self._bound)
            active = [found for found in passes if found is not None]
            if not active:
                return
            gradient, losses = (torch.stack(part).sum(0) for part in zip(*active, strict=True))
            if call.get("denoise_mask") is not None:
                gradient = gradient * call["denoise_mask"]
            move, finite = self._plan.step.move(gradient, sigma[0], input_scale)
            x -= move
            self._done.append((step, losses, finite))
            if not gradient.any():
                self._idle += 1
                return

    def write(self, report: Report, family: str, steps: int) -> None:
        if not self._done:
            report.lines.insert(
                0, "Not guided: the time range of the bound conditioning lies outside the window."
            )
            return
        report.losses += [(step, losses.nanmean(0).tolist()) for step, losses, _ in self._done]
        guided = len({step for step, _, _ in self._done})
        report.lines[:0] = [
            f"Guided {guided} of {steps} steps with {len(self._done)} updates "
            f"({family}: {', '.join(self._cut.blocks)}).",
            *self._described,
            *self._notes,
        ]
        if self._idle:
            report.lines.append(f"In {self._idle} of those steps nothing was left to correct.")
        if self._cut.frugal:
            report.lines.append("Memory was short, so updates took a slower, smaller path.")
        skipped = (~torch.stack([finite for _, _, finite in self._done])).sum(0).tolist()
        for image, count in enumerate(skipped, 1):
            if count:
                report.lines.append(
                    f"Image {image}: skipped {count} of the updates, whose gradient was not "
                    "finite. Try the model in bf16 or fp32."
                )
