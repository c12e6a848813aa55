"""The only folder that knows the insides of ComfyUI."""
