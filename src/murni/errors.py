"""The exceptions that Murni raises besides Python's own."""

from murni.core.errors import (
    CheckError,
    ConcretizationTypeError,
    DonatedArrayError,
    NonConcreteBooleanIndexError,
    TracerArrayConversionError,
    TracerBoolConversionError,
    TracerIntegerConversionError,
    UnexpectedTracerError,
    VerificationError,
)

__all__ = [
    "CheckError",
    "ConcretizationTypeError",
    "DonatedArrayError",
    "NonConcreteBooleanIndexError",
    "TracerArrayConversionError",
    "TracerBoolConversionError",
    "TracerIntegerConversionError",
    "UnexpectedTracerError",
    "VerificationError",
]
