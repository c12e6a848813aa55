"""Reading and changing attention during a model call. Nothing here needs autograd."""
