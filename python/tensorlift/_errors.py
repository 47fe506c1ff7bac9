"""The exceptions that tensorlift raises."""


class Error(Exception):
    """The base of tensorlift's own exceptions."""


class FileError(Error, OSError):
    """A model or a shared object cannot be read, loaded or written."""


class ModelError(Error):
    """The model is not valid ONNX, or cannot be compiled."""


class UnsupportedError(ModelError):
    """The model needs something that tensorlift lacks. All such operators are listed."""


class InputError(Error, ValueError):
    """An input is missing or unknown, or has the wrong element type or shape."""


class RunError(Error, RuntimeError):
    """A check in the compiled code failed, such as that of an index. The model stays usable."""
