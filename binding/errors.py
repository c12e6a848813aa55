"""The pack's one error type."""


class BindingError(ValueError):
    """Something the user can fix. The message says what happened and what to do."""
