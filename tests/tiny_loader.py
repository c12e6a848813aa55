"""A node for a test's server that takes the place of a template's three loaders."""

import os
import runpy
import sys
from pathlib import Path
from typing import ClassVar

import torch
from torch.nn import functional as F

TESTS = Path(__file__).resolve().parent  # the server has a link to this file


class Vae:
    """It reduces far more than a real one, since edit templates ask for a megapixel."""

    def __init__(self, form):
        self.form = form

    def spacial_compression_encode(self):
        return 8

    def encode(self, pixels):
        small = F.avg_pool2d(pixels[..., :3].movedim(-1, 1), 64, ceil_mode=True)
        latent = small.repeat(1, self.form.latent_channels, 1, 1)[:, : self.form.latent_channels]
        return latent[:, :, None] if self.form.latent_dimensions == 3 else latent

    def decode(self, latent):
        return torch.sigmoid(latent[:, :3] / latent.std()).movedim(1, -1)


class TinyLoader:
    RETURN_TYPES: ClassVar = ("MODEL", "CLIP", "VAE")
    FUNCTION = "load"

    @classmethod
    def INPUT_TYPES(cls):
        return {"required": {"family": ("STRING", {})}}

    def load(self, family):
        if "tiny" not in sys.modules:
            runpy.run_path(os.fspath(TESTS.parent / "lab" / "boot.py"))["load_pack"]()
            sys.path.append(os.fspath(TESTS))
        import tiny

        model = tiny.tiny_model(family)
        return model, tiny.tiny_clip(family), Vae(model.model.latent_format)


NODE_CLASS_MAPPINGS = {"TinyLoader": TinyLoader}
