"""Attention maps, losses, the step rule and presets. Imports torch, never ComfyUI."""
