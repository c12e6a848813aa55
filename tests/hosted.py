"""Running the nodes and the gradient pass on the real host."""

import comfy.samplers
import nodes
import torch
from semantic_binding.binding.guidance.presets import PRESETS, Settings, make_plan
from semantic_binding.binding.host.attention.reading import KEY, ReadingPass
from semantic_binding.binding.host.autograd.gradient import GradientPass
from semantic_binding.binding.host.models import architecture_of
from semantic_binding.binding.host.models.families import family_of
from semantic_binding.binding.host.sampling.run import own_conds
from semantic_binding.binding.host.text.conditioning import bound_in
from semantic_binding.binding.spec import Spec, apply_edits
from semantic_binding.nodes.bindings import EncodeBindings
from semantic_binding.nodes.rbind import ApplyRBind, RBindKSampler
from tiny import tiny_clip, tiny_model
from torch.utils._pytree import tree_map_only

PROMPT = "a red cube left of a fluffy crimson ball"
EDITS = "cube: red\nball: fluffy, crimson\ncube > left of > ball"


def make_spec(prompt=PROMPT, edits=EDITS):
    spec = apply_edits(Spec(prompt), edits)
    assert not spec.notes
    return spec


@torch.inference_mode()
def bound(clip, prompt=PROMPT, edits=EDITS, conditioning=None):
    return EncodeBindings.execute(clip, make_spec(prompt, edits), conditioning).args[0]


@torch.inference_mode()
def plain(clip, prompt=""):
    return nodes.CLIPTextEncode().encode(clip, prompt)[0]


def inputs(family="SD15", size=(16, 16), batch=1, **changes):
    """The stock KSampler's inputs."""
    clip = tiny_clip(family)
    return {
        "model": tiny_model(family),
        "seed": 1,
        "steps": 4,
        "cfg": 3.0,
        "sampler_name": "euler",
        "scheduler": "normal",
        "positive": bound(clip),
        "negative": plain(clip),
        "latent_image": {"samples": torch.zeros(batch, 4, *size)},
        "denoise": 1.0,
    } | changes


@torch.inference_mode()
def stock(arguments):
    return nodes.KSampler().sample(**arguments)[0]["samples"]


@torch.inference_mode()
def guided(arguments, preset="paper", strength=1.0, **settings):
    """The latent and the report of R-Bind KSampler."""
    out = RBindKSampler.execute(
        **arguments, preset=preset, strength=strength, settings=Settings(**settings)
    )
    return out.args[0]["samples"], out.args[1]


@torch.inference_mode()
def during_sampling(model, conditioning, x, use):
    """Calls use(guider, model_options) where a sampler would run, with the model loaded."""
    results = []

    def sampler(wrapped, noise, sigmas, extra_args, **_):
        results.append(use(wrapped.inner_model, extra_args["model_options"]))
        return noise

    guider = comfy.samplers.CFGGuider(model)
    guider.set_conds(conditioning, conditioning)
    guider.sample(
        x, torch.zeros_like(x), comfy.samplers.KSAMPLER(sampler), torch.tensor([0.9, 0.0]), seed=0
    )
    return results[0]


def sites(model, layers=None):
    architecture = architecture_of(model)
    return architecture.choose(layers or family_of(model).layers_for(architecture))


def reading_pass(guider, layers=None):
    """With the taps of whatever methods the conditioning has brought."""
    model, run = guider.model_patcher, guider.model_options.get(KEY)
    if run:
        return run.reading_pass(layers or run.family.layers_for(run.architecture))
    return ReadingPass(model, architecture_of(model), sites(model, layers), lambda _: ())


def positive_targets(guider):
    return bound_in(own_conds(guider, "positive")).targets


def gradients(model, conditioning, latents, sigma=0.8, layers=None, weights=None, frugal=False):
    """The gradient and the paper's three losses at each latent."""
    settings = Settings(weights or {})
    plan = make_plan(PRESETS["paper"], 1, settings, 1, family_of(model).default_step)

    def use(guider, options):
        ((cond, targets),) = positive_targets(guider)
        cut = GradientPass(reading_pass(guider, layers))
        objective, cut.frugal = plan.objective(targets, model.load_device), frugal
        found = [
            cut.gradient(cond, objective, x, x.new_full((len(x),), sigma), options)
            for x in (x.to(model.load_device, copy=True) for x in latents)
        ]
        return tree_map_only(torch.Tensor, torch.Tensor.cpu, found)

    return during_sampling(model, conditioning, latents[0], use)


def latent(model, batch=1, size=(16, 16), seed=0):
    form = model.model.latent_format
    shape = (batch, form.latent_channels, *[1] * (form.latent_dimensions - 2), *size)
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def applied(model, preset="paper", strength=1.0):
    return ApplyRBind.execute(model, preset, strength).args[0]


def distance(actual, expected):
    """Relative L2 error."""
    return float((actual - expected).norm() / expected.norm())
