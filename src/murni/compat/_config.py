"""`jax.config`, and the context managers that set its options for a block."""

import contextlib
import enum
import importlib
import itertools
import os
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from murni.compat import _promotion
from murni.core import errors, settings
from murni.core.devices import platform
from murni.runtime import platforms
from murni.transforms.diagnostics.nans import watching


def warn(message: str) -> None:
    errors.warn(UserWarning, message)


class _Option(NamedTuple):
    default: Any
    # Acts on a value, or complains that Murni cannot. Without it, every value is met by doing nothing.
    vet: Callable[[str, Any], None] | None = None
    setting: str | None = None  # The field of `Settings` that holds it.


def _only(*honoured: Any) -> Callable[[str, Any], None]:
    """For an option that changes results."""

    def vet(name: str, value: Any) -> None:
        if value not in honoured:
            raise NotImplementedError(f"Murni does not support {name}={value!r}. Leave it at {honoured[0]!r}.")

    return vet


def _diagnostic(*quiet: Any) -> _Option:
    """An option that only adds checks, so that a correct program gives the same results without it."""

    def vet(name: str, value: Any) -> None:
        if value not in quiet:
            warn(f"Murni does not make the checks of {name}={value!r}; it runs without them.")

    return _Option(quiet[0], vet)


def _promotion_option(*values: str) -> _Option:
    def vet(name: str, value: Any) -> None:
        if value not in values:
            raise ValueError(f"{name} must be one of {values}, not {value!r}.")
        if value != values[0]:
            _promotion.start_checking()

    return _Option(values[0], vet, "extra")


class ExplicitX64Mode(enum.Enum):
    ALLOW = "allow"
    WARN = "warn"


def _held(option: _Option, name: str, value: Any) -> dict[str, Any]:
    """The change to the settings that gives the option this value."""
    if option.setting == "extra":
        others = {pair for pair in settings.current().extra if pair[0] != name}
        return {"extra": frozenset(others if value == option.default else {*others, (name, value)})}
    if option.setting == "explicit_64":
        return {"explicit_64": ExplicitX64Mode(value) is ExplicitX64Mode.ALLOW}
    return {str(option.setting): bool(value) != option.default}  # Each such setting is off by default.


def _choose_platform(name: str, value: Any) -> None:
    wanted = ["cuda" if kind == "gpu" else kind for kind in (value or "").split(",") if kind]
    if wanted == ["cpu"]:
        platforms.requested.cpu_only = True
    if wanted and "cpu" not in wanted and (found := platform().name) not in wanted:
        raise RuntimeError(f"{name}={value!r} rules out {found}, the platform that Murni found. See `murni doctor`.")


def _choose_device_count(name: str, value: Any) -> None:
    if value == -1:
        return
    if not isinstance(value, int) or value < 1:
        raise ValueError(f"{name} must be a number of devices, not {value!r}.")
    if platforms.find.cache_info().currsize and (found := len(platform().local_devices)) != value:
        raise RuntimeError(f"{name}={value} comes too late: there are already {found} devices. Set it first.")
    platforms.requested.cpu_devices = value


_OPTIONS = {
    "jax_enable_x64": _Option(False, _only(False, True), "x64"),
    "jax_explicit_x64_dtypes": _Option("warn", _only("warn", "allow", *ExplicitX64Mode), "explicit_64"),
    "jax_disable_jit": _Option(False, _only(False, True), "disable_jit"),
    "jax_log_compiles": _Option(False),
    "jax_platforms": _Option(None, _choose_platform),
    "jax_platform_name": _Option("", _choose_platform),
    "jax_num_cpu_devices": _Option(-1, _choose_device_count),
    "jax_threefry_partitionable": _Option(True, _only(True, False), "paired_words"),
    "jax_default_prng_impl": _Option("threefry2x32", _only("threefry2x32")),
    "jax_enable_custom_prng": _Option(False, _only(False, True), "extra"),
    "jax_debug_nans": _Option(False, _only(False, True), "nans"),
    "jax_debug_infs": _diagnostic(False),
    "jax_debug_key_reuse": _Option(False),  # Murni always warns of it.
    "jax_check_tracer_leaks": _diagnostic(False),
    "jax_explain_cache_misses": _diagnostic(False),
    "jax_numpy_rank_promotion": _promotion_option("allow", "warn", "raise"),
    "jax_numpy_dtype_promotion": _promotion_option("standard", "strict"),
    "jax_legacy_prng_key": _diagnostic("allow"),
    # Products always have full precision, arrays stay where they are put, and Murni keeps a cache of its own.
    "jax_default_matmul_precision": _Option(None),
    "jax_default_device": _Option(None),
    "jax_transfer_guard": _Option(None),
    "jax_cpu_enable_async_dispatch": _Option(True),
    "jax_enable_checks": _Option(False),
    "jax_traceback_filtering": _Option("auto"),
    "jax_enable_compilation_cache": _Option(True),
    "jax_compilation_cache_dir": _Option(None),
    "jax_persistent_cache_min_compile_time_secs": _Option(1.0),
    "jax_persistent_cache_min_entry_size_bytes": _Option(0),
    "jax_persistent_cache_enable_xla_caches": _Option(None),
}
_WORDS = dict.fromkeys(("1", "true", "t", "yes", "y", "on"), True) | dict.fromkeys(
    ("0", "false", "f", "no", "n", "off"), False
)
_values: dict[str, Any] = {}
_overrides = threading.local()


def _option(name: str) -> _Option:
    if name not in _OPTIONS:
        raise AttributeError(
            f"jax.config has no option {name!r}: `jax` is an alias for Murni in this process. "
            "The page docs/jax-programs.md lists the options that it knows."
        )
    return _OPTIONS[name]


def _vetted(name: str, value: Any) -> _Option:
    option = _option(name)
    if option.vet:
        option.vet(name, value)
    return option


class Config:
    """JAX's options, as attributes."""

    __slots__ = ()

    def read(self, name: str) -> Any:
        option = _option(name)
        if option.setting == "extra":
            return dict(settings.current().extra).get(name, option.default)
        if option.setting == "explicit_64":
            return ExplicitX64Mode.ALLOW if settings.current().explicit_64 else ExplicitX64Mode.WARN
        if option.setting:
            return getattr(settings.current(), option.setting) != option.default
        return vars(_overrides).get(name, _values.get(name, option.default))

    __getattr__ = read

    def update(self, name: str, val: Any) -> None:
        if (option := _vetted(name, val)).setting == "nans":
            watching.watch_from_now(bool(val))
        elif option.setting:
            settings.update(**_held(option, name, val))
        else:
            _values[name] = val

    def parse_flags_with_absl(self) -> None:
        """Set each option that the command line has as `--jax_name=value`, and let absl accept those flags."""
        flags = importlib.import_module("absl.flags")
        for name, option in _OPTIONS.items():
            if name not in flags.FLAGS:
                define = flags.DEFINE_boolean if isinstance(option.default, bool) else flags.DEFINE_string
                define(name, None, "An option of JAX.")
        for word in itertools.takewhile("--".__ne__, sys.argv[1:]):
            name, _, text = word.removeprefix("--").partition("=")
            if word.startswith("--") and name in _OPTIONS:
                _set_from_text(name, text or "true", word)

    config_with_absl = parse_flags_with_absl

    @property
    def values(self) -> dict[str, Any]:
        return {name: self.read(name) for name in _OPTIONS}

    @property
    def x64_enabled(self) -> bool:
        return settings.current().x64


config = Config()


def _block(option: _Option, name: str, value: Any) -> contextlib.AbstractContextManager[None]:
    if option.setting != "nans":
        return settings.using(**_held(option, name, value))
    # While a function is traced the option has no effect in JAX either.
    return contextlib.nullcontext() if watching.is_transforming() else watching.watching(bool(value))


class Switch:
    """Calling it gives a block in which this thread sees another value of one option."""

    def __init__(self, name: str) -> None:
        self.name = name

    @property
    def value(self) -> Any:
        return config.read(self.name)

    @contextlib.contextmanager
    def __call__(self, new_val: Any = True) -> Iterator[None]:
        if (option := _vetted(self.name, new_val)).setting:
            with _block(option, self.name, new_val):
                yield
            return
        before = dict(vars(_overrides))
        vars(_overrides)[self.name] = new_val
        try:
            yield
        finally:
            vars(_overrides).clear()
            vars(_overrides).update(before)


_SWITCHED = (
    "check_tracer_leaks", "debug_infs", "debug_key_reuse", "debug_nans", "default_device", "default_matmul_precision",
    "default_prng_impl", "enable_checks", "enable_custom_prng", "enable_x64", "explain_cache_misses",
    "legacy_prng_key", "log_compiles", "numpy_dtype_promotion", "numpy_rank_promotion", "threefry_partitionable",
    "transfer_guard",
)  # fmt: skip
SWITCHES = {name: Switch(f"jax_{name}") for name in _SWITCHED}


def _set_from_text(name: str, text: str, source: str) -> None:
    kind = type(_OPTIONS[name].default)
    if kind is bool and text.lower() not in _WORDS:
        raise ValueError(f"{source} is neither true nor false. Set it to 1 or 0.")
    config.update(name, _WORDS[text.lower()] if kind is bool else kind(text) if kind in (int, float) else text)


def read_environment() -> None:
    """Set each option whose name, in capitals, is an environment variable."""
    for name in _OPTIONS:
        if text := os.environ.get(name.upper()):
            _set_from_text(name, text, f"{name.upper()}={text!r}")
