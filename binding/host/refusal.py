"""The error of a pass beside the sampler's. The run itself can go on without that pass."""

import comfy.model_management

from ..errors import BindingError


class NoGradient(BindingError):
    """The model's attention cannot be read, or not differentiated."""

    def __init__(self, cause: str, advice: str) -> None:
        """`cause` is a clause with no full stop, and `advice` is whole sentences."""
        super().__init__(f"Semantic Binding cannot follow this model: {cause}. {advice}")
        self.cause, self.advice = cause, advice


def is_out_of_memory(error: BaseException) -> bool:
    """By the host's own test, or by the message: a Mac raises a plain RuntimeError."""
    host = comfy.model_management
    is_known = (
        host.is_oom(error) if hasattr(host, "is_oom") else isinstance(error, host.OOM_EXCEPTION)
    )
    return is_known or "out of memory" in str(error).lower()
