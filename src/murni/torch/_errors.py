"""The importer's exceptions."""


class ConversionError(RuntimeError):
    """A PyTorch module cannot be converted."""


class UnsupportedOperatorError(ConversionError, NotImplementedError):
    """A module uses operators that Murni lacks. The message lists them all."""


class DataDependentError(ConversionError):
    """A branch, a loop or a shape depends on the values in a tensor."""
