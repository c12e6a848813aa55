import logging
from copy import deepcopy
from unittest import mock

import comfy.cldm.cldm
import comfy.cli_args
import comfy.controlnet
import comfy.model_management
import comfy.ops
import comfy.samplers
import comfy.supported_models
import literal
import nodes
import pytest
import torch
from comfy.patcher_extension import WrappersMP
from comfy_extras.nodes_easycache import EasyCacheNode
from comfy_extras.nodes_model_advanced import ModelSamplingDiscrete
from hosted import PROMPT, applied, bound, distance, gradients, guided, inputs, latent, plain, stock
from semantic_binding.binding.errors import BindingError
from semantic_binding.binding.guidance.step import Step
from semantic_binding.binding.guidance.terms import TERMS
from semantic_binding.binding.host.autograd import weights
from semantic_binding.binding.host.autograd.footprint import Footprint
from semantic_binding.binding.host.text.conditioning import KEY
from semantic_binding.lab import random_models
from semantic_binding.nodes.rbind import RBindKSampler
from semantic_binding.nodes.settings import RBindSettings
from tiny import FAMILIES, TINY, build, tiny_clip, tiny_model


@pytest.mark.parametrize("prediction", ["eps", "v_prediction"])
def test_a_run_equals_algorithm_1_in_the_unit_variance_latent(prediction):
    """SD1.5's schedule and step size. The reference is DDIM, written with alpha-bar."""
    steps, cfg, alpha = 6, 3.0, 6.0
    arguments = inputs(steps=steps, cfg=cfg)
    (arguments["model"],) = ModelSamplingDiscrete().patch(arguments["model"], prediction, False)
    model = build("SD15").model
    positive, negative = (arguments[name][0][0].clone() for name in ("positive", "negative"))
    targets = arguments["positive"][0][1][KEY][0].targets
    sigmas = comfy.samplers.calculate_sigmas(model.model_sampling, "normal", steps)
    alpha_bar = 1 / (1 + sigmas**2)

    def network(z, i, context):
        t = model.model_sampling.timestep(sigmas[i : i + 1]).float()
        return literal.forward(
            lambda options: model.diffusion_model(z, t, context, transformer_options=options),
            lambda _, __, positions: positions == 16,
        )

    z = torch.randn(1, 4, 16, 16, generator=torch.manual_seed(arguments["seed"]))
    for i in range(steps):
        for _ in range(2 if i < steps / 2 else 0):
            z = z.detach().requires_grad_()
            loss = literal.losses(network(z, i, positive)[1].view(4, 4, -1), targets).sum()
            z = z - alpha * torch.autograd.grad(loss, z)[0]
        with torch.no_grad():
            conditional, unconditional = network(z, i, positive)[0], network(z, i, negative)[0]
            noise = unconditional + cfg * (conditional - unconditional)
            if prediction == "v_prediction":
                noise = alpha_bar[i].sqrt() * noise + (1 - alpha_bar[i]).sqrt() * z
            clean = (z - (1 - alpha_bar[i]).sqrt() * noise) / alpha_bar[i].sqrt()
            z = alpha_bar[i + 1].sqrt() * clean + (1 - alpha_bar[i + 1]).sqrt() * noise
    expected = model.process_latent_out(z)
    assert distance(stock(arguments), expected) > 0.02
    assert distance(guided(arguments)[0], expected) < 2e-4


@pytest.mark.parametrize("family", FAMILIES)
def test_strength_0_is_stock_and_strength_1_is_not(family):
    arguments = inputs(family, size=(13, 18), batch=2, sampler_name="euler_ancestral")
    before = stock(arguments)
    samples, report = guided(arguments, strength=0)
    assert torch.equal(samples, before)
    assert report == "Not guided: strength is 0."
    samples, report = guided(arguments, "balanced")
    assert samples.isfinite().all()
    assert not torch.equal(samples, before)
    assert report.startswith("Guided")
    assert torch.equal(stock(arguments), before)


@pytest.mark.parametrize("family", ["SD15", "SD3"])
def test_several_chunks(family):
    positive = bound(tiny_clip(family), "cat " * 160 + PROMPT)
    arguments = inputs(family, positive=positive, steps=2)
    assert positive[0][0].shape[1] >= 3 * 77
    assert not torch.equal(guided(arguments)[0], stock(arguments))


def state(model):
    """Everything that a pass changes for a while."""
    modules = [
        (
            sorted(vars(m)),
            [id(p) for p in m._parameters.values()],
            len(m._forward_hooks) + len(m._forward_pre_hooks),
        )
        for m in model.model.modules()
    ]
    flags = (getattr(comfy.model_management, "in_training", None), dict(vars(comfy.cli_args.args)))
    return modules, flags, torch.is_grad_enabled(), torch._C._len_torch_function_stack()


@pytest.mark.parametrize("how", ["error", "cancel"])
@pytest.mark.parametrize("family", ["SD15", "SD3.5", "Flux"])
def test_a_run_that_fails_or_is_cancelled_at_any_layer_leaves_nothing_behind(
    family, how, monkeypatch
):
    arguments = inputs(family, steps=1, size=(8, 8), batch=2)
    expected, before = stock(arguments), state(arguments["model"])
    raised = comfy.model_management.InterruptProcessingException if how == "cancel" else KeyError
    cast, uncast = comfy.ops.cast_bias_weight, comfy.ops.uncast_bias_weight
    count = {"calls": 0, "pinned": 0, "fail_at": None}

    def counted(function, pins):
        def call(*args, **kwargs):
            count["calls"] += pins >= 0
            if pins >= 0 and count["calls"] == count["fail_at"]:
                raise raised
            count["pinned"] += pins
            return function(*args, **kwargs)

        return call

    with monkeypatch.context() as patch:
        patch.setattr(comfy.ops, "cast_bias_weight", counted(cast, 1))
        patch.setattr(comfy.ops, "uncast_bias_weight", counted(uncast, -1))
        patch.setattr(weights, "_run", counted(weights._run, 0))
        if how == "cancel":  # and on the checkpointed path
            patch.setattr(Footprint, "needed", lambda _, __, frugal: 1 if frugal else 10**15)
        guided(arguments, updates=1)
        for fail_at in range(1, count["calls"], count["calls"] // 12):  # forward, backward
            count.update(calls=0, fail_at=fail_at)
            with pytest.raises(raised):
                guided(arguments, updates=1)
            assert count["pinned"] == 0
            assert state(arguments["model"]) == before
    assert torch.equal(stock(arguments), expected)


def test_apply_equals_the_ksampler_and_is_not_applied_twice():
    arguments = inputs()
    expected = guided(arguments)[0]
    patched = applied(applied(arguments["model"], "fast"))
    assert torch.equal(stock(arguments | {"model": patched}), expected)
    assert torch.equal(guided(arguments | {"model": patched})[0], expected)
    assert torch.equal(stock(arguments | {"model": applied(patched, strength=0)}), stock(arguments))


def test_a_patched_model_carries_nothing_to_the_next_prompt_or_size():
    patched = applied(tiny_model("SD15"))
    stock(inputs(model=patched))
    second = inputs(size=(9, 24), positive=bound(tiny_clip("SD15"), "a green hat", "hat: green"))
    assert torch.equal(stock(second | {"model": patched}), guided(second)[0])


def test_other_packs_wrappers_still_run():
    model, note = tiny_model("SD15").clone(), mock.Mock()  # a pass puts a patch's own lists back

    def wrap(name):
        return lambda executor, *a, **k: (note(name), executor(*a, **k))[1]

    def unet_wrapper(apply_model, call):
        note("gradient" if call["input"].requires_grad else "step")
        return apply_model(call["input"], call["timestep"], **call["c"])

    model.add_wrapper_with_key(WrappersMP.SAMPLER_SAMPLE, "before", wrap("before"))
    model.set_model_unet_function_wrapper(unet_wrapper)
    model = applied(model)
    model.add_wrapper_with_key(WrappersMP.SAMPLER_SAMPLE, "after", wrap("after"))
    stock(inputs(model=model, steps=2, cfg=1.0))
    calls = [call.args[0] for call in note.call_args_list]
    assert calls == ["before", "after", "gradient", "gradient", "step", "step"]


def test_a_step_cache_does_not_answer_the_gradient_pass():
    cached = EasyCacheNode.execute(tiny_model("SD15"), 3.0, 0.0, 1.0, False).args[0]
    assert guided(inputs(model=cached, steps=8))[1].startswith("Guided 4 of 8 steps with 8 updates")


def test_v_prediction_with_zero_terminal_snr_moves_by_the_papers_step():
    """Its first sigma is in the thousands, where a wrong scale would show at once."""
    (model,) = ModelSamplingDiscrete().patch(tiny_model("SD15"), "v_prediction", True)
    arguments, seen = inputs(model=model, steps=1, cfg=1.0), mock.Mock()
    model.set_model_sampler_post_cfg_function(
        lambda a: (seen(a["input"], a["sigma"]), a["denoised"])[1]
    )
    stock(arguments)
    guided(arguments, updates=1, step=Step("gradient", 0.5))
    (x, sigma), (moved, _) = (call.args for call in seen.call_args_list)
    ((gradient, _),) = gradients(model, arguments["positive"], [x], float(sigma))
    scale = (1 + float(sigma) ** 2) ** 0.5
    assert distance((x - moved) / scale, 0.5 * gradient * scale) < 0.01


def test_controlnet():
    config = TINY["SD15"][1] | {"num_heads": 8, "hint_channels": 3, "dtype": torch.float32}
    config.pop("out_channels")
    arguments = inputs()
    with torch.inference_mode():
        network = random_models.randomise(
            comfy.cldm.cldm.ControlNet(**config, operations=comfy.ops.manual_cast)
        )
        control = comfy.controlnet.ControlNet(network, load_device=torch.device("cpu"))
        positive, negative = nodes.ControlNetApplyAdvanced().apply_controlnet(
            arguments["positive"],
            arguments["negative"],
            control,
            torch.ones(1, 128, 128, 3),
            1.0,
            0.0,
            1.0,
        )
    controlled = arguments | {"positive": positive, "negative": negative}
    samples, report = guided(controlled)
    assert "skipped" not in report
    assert distance(samples, stock(controlled)) > 0.01
    assert distance(samples, guided(arguments)[0]) > 0.01

    # The control is a constant of the gradient, so a patch that adds the same must give the same.
    x, outputs = [latent(arguments["model"])], []
    with network.register_forward_hook(lambda _, __, out: outputs.append(deepcopy(out))):
        ((gradient, _),) = gradients(arguments["model"], positive, x)
    patched, (control,) = arguments["model"].clone(), outputs
    patched.set_model_output_block_patch(
        lambda h, skip, options: (
            h if options["block"][1] else h + control["middle"][0],
            skip + control["output"][-1 - options["block"][1]],
        )
    )
    ((expected, _),) = gradients(patched, arguments["positive"], x)
    assert distance(gradient, expected) < 1e-4
    assert distance(gradients(arguments["model"], arguments["positive"], x)[0][0], expected) > 0.05


def test_nothing_to_bind_samples_normally_and_says_so():
    arguments = inputs(
        positive=bound(tiny_clip("SD15"), "masterpiece", ""), sampler_name="dpm_fast"
    )
    samples, report = guided(arguments)
    assert torch.equal(samples, stock(arguments))
    assert report == "Not guided: there is nothing to bind."


def test_apply_lets_plain_conditioning_through_with_a_log_line(caplog):
    arguments = inputs(positive=plain(tiny_clip("SD15"), PROMPT))
    with caplog.at_level(logging.INFO):
        samples = stock(arguments | {"model": applied(arguments["model"])})
    assert torch.equal(samples, stock(arguments))
    assert "has no bindings. Put Bind Prompt in place" in caplog.text


def test_the_window_counts_steps_on_sd3_with_karras():
    assert guided(inputs("SD3", size=(4, 4), scheduler="karras", steps=8))[1].startswith(
        "Guided 4 of 8"
    )


def test_an_unknown_architecture_is_refused_by_name():
    config = {"stable_cascade_stage": "c", "c_cond": 32, "c_hidden": [32, 32], "nhead": [2, 2]}
    with torch.inference_mode():
        model = random_models.build("Stable_Cascade_C", config | {"blocks": [[1, 1], [1, 1]]})
    with pytest.raises(BindingError, match=r"not support the Stable_Cascade_C architecture"):
        applied(model)


@pytest.mark.parametrize(
    ("name", "like", "read"),
    [
        ("SSD1B", "SDXL", "SDXL: output.0, output.1"),
        ("FluxInpaint", "Flux", "Flux.1: block.0, block.1, block.2"),
        ("SDXLRefiner", "SDXL", "SDXL Refiner: input.7, input.8, output.0, output.1, output.2"),
    ],
)
def test_a_supported_network_needs_no_record_of_its_own(name, like, read):
    changes = {"FluxInpaint": {"in_channels": 96}, "SDXLRefiner": {"adm_in_channels": 1312}}
    with torch.inference_mode():
        model = random_models.build(name, TINY[like][1] | changes.get(name, {}))
    arguments = inputs(like, model=model, steps=1)
    samples, report = guided(arguments)
    assert f"({read})" in report
    assert not torch.equal(samples, stock(arguments))


@pytest.mark.parametrize(
    "layers", ["input.3", "input.7, output.0", "block.5", "nonsense!", "9" * 5000, "input.8-7"]
)
def test_a_layer_choice_that_matches_nothing_lists_the_layers(layers):
    with pytest.raises(BindingError, match=r"matches no attention layer.*input\.1, input\.2"):
        guided(inputs(), layers=layers)


@pytest.mark.parametrize(
    ("family", "layers", "read"),
    [
        ("SD15", " Input 1 - 4,middle, ", "input.1, input.2, input.4, middle.0"),
        ("SD3", "0, block.4-9", "block.0, block.4, block.5"),
    ],
)
def test_chosen_layers_are_read(family, layers, read):
    assert f": {read})." in guided(inputs(family, steps=1), layers=layers)[1]


def test_a_non_finite_update_is_skipped_for_that_image_and_reported():
    def spoil(h, _):
        if h.requires_grad:
            h.register_hook(lambda g: torch.cat([g[:1], g[1:] * torch.nan]))
        return h

    model = tiny_model("SD15").clone()
    model.set_model_input_block_patch(spoil)
    arguments = inputs(batch=2)
    samples, report = guided(arguments | {"model": model})
    assert torch.equal(samples[0], guided(arguments)[0][0])
    assert torch.equal(samples[1], stock(arguments)[1])
    assert "Image 2: skipped 4 of the updates" in report
    assert "Image 1" not in report


def test_settings_node():
    def settings(**changes):
        defaults = {i.id: i.default for i in RBindSettings.define_schema().inputs} | {
            "step_rule": "gradient"
        }
        return RBindSettings.execute(**defaults | changes).args[0]

    @torch.inference_mode()
    def run(chosen):
        return RBindKSampler.execute(**inputs(), preset="paper", strength=1.0, settings=chosen).args

    assert torch.equal(run(settings())[0]["samples"], guided(inputs())[0])
    assert torch.equal(run(settings(step=12.0))[0]["samples"], guided(inputs(), strength=2.0)[0])
    assert settings(step=2.0, step_rule="length").step == Step("length", 2.0)
    assert settings(attribute_weight=2.0, relation_weight=0.0).weights == {
        "focus": 1.0,
        "attribute": 2.0,
        "relation": 0.0,
        "direction": 1.0,
        "part": 1.0,
        "count": 1.0,
    }
    _, report, plot = run(settings(window=1.0, updates=3))
    assert report.startswith("Guided 4 of 4 steps with 12 updates")
    assert plot.shape[::3] == (1, 3)
    with pytest.raises(BindingError, match="All the loss weights are 0"):
        settings(**{f"{term.name}_weight": 0 for term in TERMS})
