"""Every error that Plait raises on purpose."""


class PlaitError(Exception):
    """The base of all Plait's errors."""


class ModelError(PlaitError):
    """The model cannot be read, or its graph is malformed."""


class InputError(PlaitError):
    """An input or an option does not fit the model."""


class UnsupportedError(PlaitError):
    """The model is valid, but uses something that Plait or the chosen backends lack."""


class DeadlineError(PlaitError, TimeoutError):
    """A call was stopped before it had finished."""


class BackendError(PlaitError):
    """A backend could not start, compile or run."""
