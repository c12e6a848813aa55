"""Everything that touches ComfyUI: tokens, model families, the gradient pass, the sampler hook."""
