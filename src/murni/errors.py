"""The exceptions that Murni raises besides Python's own."""

from murni.core.errors import (
    CheckError,
    ConcretizationTypeError,
    DonatedArrayError,
    GatherWarning,
    NonConcreteBooleanIndexError,
    ProcessError,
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
    "GatherWarning",
    "NonConcreteBooleanIndexError",
    "ProcessError",
    "TracerArrayConversionError",
    "TracerBoolConversionError",
    "TracerIntegerConversionError",
    "UnexpectedTracerError",
    "VerificationError",
]
