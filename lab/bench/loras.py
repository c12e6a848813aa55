"""What two rank-32 LoRAs cost in a step of SDXL, on random weights, beside the host's hooks."""

import argparse
import json
import statistics
from typing import Any
from unittest import mock

import comfy.hooks
import comfy.sample
import comfy.samplers
import torch
from torch import Tensor

from ...binding.guidance.cast import Cast, Member
from ...binding.guidance.targets import Targets
from ...binding.host.lora.files import LoraFile
from ...binding.host.sampling.joining import conditioning_with
from ...binding.host.text.conditioning import KEY, Bindings
from ...binding.methods.lora import Applied, Lora, LorasRequest
from ...binding.methods.sharing import Prepared
from ...binding.methods.whereabouts import Where
from ...binding.spec import Spec
from ..random_models import SDXL, build
from .timing import Times, timed

RANK = 32
# Of the way from noise to picture: one step with the regions' bias, and one after it.
STEPS = {"early": 0.3, "late": 0.7}
_SMALL = {"transformer_depth": [0, 0, 1, 1, 1, 1], "transformer_depth_middle": 1}
_SMALL |= {"transformer_depth_output": [0, 0, 0] + [1] * 6}
_CAST = Cast(
    tuple(Member(str(at), (at,), tuple(range(at, at + 12)), has_parts=True) for at in (1, 15))
)


def _random_lora(model: Any) -> dict[str, Tensor]:
    """For every linear layer of the transformers, as kohya's trainer makes them."""
    tensors = {}
    for path, layer in model.model.diffusion_model.named_modules():
        if hasattr(layer, "in_features") and ("transformer_blocks" in path or ".proj_" in path):
            name = f"lora_unet_{path.replace('.', '_')}"
            for part, shape in (
                ("down", (RANK, layer.in_features)),
                ("up", (layer.out_features, RANK)),
            ):
                tensors[f"{name}.lora_{part}.weight"] = 0.01 * torch.randn(shape).half()
    return tensors


def _check(report: Any, request: Any) -> None:
    if [(f.where, f.not_run) for f in report.find(Applied)] != [(Where.REGION, 0)] * 2:
        raise SystemExit(f"The LoRAs did not act: {report.facts[request]}")


def _positives(model: Any) -> dict[str, Any]:
    files, extra = [_random_lora(model) for _ in range(2)], {"pooled_output": torch.randn(1, 1280)}
    texts = torch.randn(5, 1, 77, 2048)
    plain, *others = ([text, extra] for text in texts)
    loras = (Lora(at, "", LoraFile("", file), 1.0, 0.0, 1.0) for at, file in enumerate(files))
    request = LorasRequest(1.0, tuple(loras), None, listener=_check)
    prepared = Prepared(_CAST, others[:2], [plain, *others[2:]])
    bindings = Bindings(Spec(""), Targets(), (), texts[0], "").carrying(request, prepared)
    hooked = []
    for file, own, half in zip(files, others, torch.eye(2)[:, None, None], strict=False):
        hooks = comfy.hooks.create_hook_lora(file, 1.0, 0.0)
        hooked += comfy.hooks.set_conds_props([[own]], 1.0, "default", half, hooks)[0]
    bound = conditioning_with([[texts[0], extra | {KEY: (bindings,)}]], request)
    return {"plain": [plain], "subject_options": bound, "hooks": hooked}


def _sample(model: Any, positive: Any, side: int, times: Times, name: str) -> None:
    levels = map(model.get_model_object("model_sampling").percent_to_sigma, STEPS.values())
    guider, empty = comfy.samplers.CFGGuider, torch.zeros(1, 4, side // 8, side // 8)
    with mock.patch.object(guider, "predict_noise", timed(times, name, guider.predict_noise)):
        comfy.sample.sample_custom(
            *(model, torch.randn_like(empty), 1.0, comfy.samplers.ksampler("euler")),
            *(torch.tensor([*levels, 0]), positive, [], empty),
            disable_pbar=True,
        )


@torch.inference_mode()
def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(prog="dev.py bench loras", description=__doc__)
    parser.add_argument("--side", type=int, default=1024)
    parser.add_argument("--rounds", type=int, default=2, help="the hooks run once")
    parser.add_argument("--small", action="store_true", help="a shallow SDXL, to try the command")
    args = parser.parse_args(argv)
    model = build("SDXL", SDXL | (_SMALL if args.small else {}), dtype=torch.bfloat16)
    positives, times = _positives(model), Times(list)
    _sample(model, positives["subject_options"], 128, Times(list), "")  # loads and warms up

    def show(name: str) -> None:
        steps = {
            step: [statistics.median(times[n][at :: len(STEPS)]) for n in (name, "plain")]
            for at, step in enumerate(STEPS)
        }
        ratios = {f"{step}_vs_plain": own / plain for step, (own, plain) in steps.items()}
        print(json.dumps({name: ratios, "seconds": times}), flush=True)

    for number in range(args.rounds):
        for name in sorted(("plain", "subject_options"), reverse=bool(number % 2)):
            _sample(model, positives[name], args.side, times, name)
    show("subject_options")
    model.hook_mode = comfy.hooks.EnumHookMode.MinVram  # or it keeps a copy of the model per LoRA
    _sample(model, positives["hooks"], args.side, times, "hooks")
    show("hooks")
