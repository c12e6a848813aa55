"""The gradient pass: weights, other packs' patches and memory."""
