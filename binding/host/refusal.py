"""The error of a pass beside the sampler's. The run itself can go on without that pass."""

from ..errors import BindingError


class NoGradient(BindingError):
    """The model's attention cannot be read, or not differentiated."""

    def __init__(self, cause: str, advice: str) -> None:
        """`cause` is a clause with no full stop, and `advice` is whole sentences."""
        super().__init__(f"Semantic Binding cannot follow this model: {cause}. {advice}")
        self.cause, self.advice = cause, advice
