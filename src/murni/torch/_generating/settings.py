"""The settings of one call, by transformers' names: the model's own, under the caller's, checked."""

import dataclasses
import difflib
import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from murni.core.array import Array, is_array_like
from murni.core.source import at, user_source
from murni.core.tracing import Tracer


def refusal(kind: type[Exception], text: str) -> Exception:
    return kind(f"generate: {text}{at(user_source())}")


@dataclasses.dataclass
class Settings:
    """A setting of None, from the caller or the model, stands for the default here."""

    max_new_tokens: int | None = None
    max_length: int | None = None
    min_new_tokens: int | None = None
    min_length: int = 0
    eos_token_id: tuple[int, ...] = ()
    pad_token_id: int | None = None
    bos_token_id: int | None = None
    num_return_sequences: int = 1

    do_sample: bool = False
    temperature: Any = 1.0
    top_k: int = 0
    top_p: Any = None
    min_p: Any = None

    num_beams: int = 1
    length_penalty: Any = 1.0
    early_stopping: bool | str = False

    repetition_penalty: Any = None
    no_repeat_ngram_size: int = 0
    bad_words_ids: tuple[tuple[int, ...], ...] = ()
    suppress_tokens: tuple[int, ...] = ()
    begin_suppress_tokens: tuple[int, ...] = ()
    forced_bos_token_id: tuple[int, ...] = ()
    forced_eos_token_id: tuple[int, ...] = ()
    renormalize_logits: bool = False

    decoder_start_token_id: int | None = None
    decoder_input_ids: Any = None
    # Whisper's.
    language: Any = None
    task: str | None = None
    forced_decoder_ids: Any = None
    no_timestamps_token_id: int | None = None
    lang_to_id: Any = None
    task_to_id: Any = None
    language_codes: Any = None

    @property
    def filler(self) -> int:
        """What stands before a short prompt and after an end token."""
        return next(x for x in (self.pad_token_id, *self.eos_token_id, 0) if x is not None)


_NAMES = [field.name for field in dataclasses.fields(Settings)]
# What a model needs to start at all, and keeps when `count` sets its other settings aside.
_STRUCTURE = {"pad_token_id", "bos_token_id", *_NAMES[_NAMES.index("decoder_start_token_id") :]}
_TOP_K = 50  # transformers' default, which a model's saved settings leave out.
# Settings that are not supported, with the values at which they do nothing.
_IDLE: dict[str, tuple[Any, ...]] = {
    "use_cache": (True, False),
    "cache_implementation": ("dynamic", "static", "hybrid", "sliding_window", "hybrid_chunked", "offloaded"),
    **dict.fromkeys(["typical_p", "encoder_repetition_penalty", "guidance_scale", "num_beam_groups"], (1,)),
    **dict.fromkeys(["epsilon_cutoff", "eta_cutoff", "diversity_penalty", "penalty_alpha"], (0,)),
    **dict.fromkeys(["encoder_no_repeat_ngram_size", "remove_invalid_values", "token_healing"], (0,)),
    **dict.fromkeys(["return_timestamps", "return_dict_in_generate", "output_scores"], (False,)),
    **dict.fromkeys(["return_token_timestamps", "condition_on_prev_tokens"], (False,)),
}
_SAMPLING_ONLY = {"typical_p", "epsilon_cutoff", "eta_cutoff", "top_h"}


def _plain(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [*map(_plain, value)]
    return np.asarray(value).tolist() if is_array_like(value) and not isinstance(value, Tracer) else value


def _integer(least: int) -> tuple[str, Callable[[Any], Any]]:
    wanted = f"a Python integer from {least} to 2**30, which under jit is static"
    return wanted, lambda x: x if type(x) is int and least <= x <= 2**30 else None


def _number(wanted: str, fits: Callable[[float], bool]) -> tuple[str, Callable[[Any], Any]]:
    def checked(x: Any) -> Any:
        if isinstance(x, Array):
            return None if x.ndim else x
        return float(x) if type(x) in (int, float) and math.isfinite(x) and fits(x) else None

    return wanted, checked


def _tokens(x: Any) -> tuple[int, ...] | None:
    found = x if isinstance(x, list) else [x]
    return tuple(found) if all(type(token) is int for token in found) else None


def _words(x: Any) -> Any:
    words = tuple(_tokens(word) if isinstance(word, list) else None for word in x) if isinstance(x, list) else [None]
    return words if all(words) else None


_FLAG = "True or False", lambda x: x if type(x) is bool else None
_TOKEN = "a token", lambda x: x if type(x) is int else None
_TOKENS = "a token or a list of tokens", _tokens
# What each setting must be, and a function that gives it in its usual form, or None if it is not that.
_CHECKS: dict[str, tuple[str, Callable[[Any], Any]]] = {
    **dict.fromkeys(["max_new_tokens", "max_length", "num_beams", "num_return_sequences"], _integer(1)),
    **dict.fromkeys(["min_new_tokens", "min_length", "top_k", "no_repeat_ngram_size"], _integer(0)),
    **dict.fromkeys(["pad_token_id", "bos_token_id", "decoder_start_token_id"], _TOKEN),
    **dict.fromkeys(["eos_token_id", "forced_bos_token_id", "forced_eos_token_id"], _TOKENS),
    **dict.fromkeys(["suppress_tokens", "begin_suppress_tokens"], _TOKENS),
    **dict.fromkeys(["do_sample", "renormalize_logits"], _FLAG),
    **dict.fromkeys(["top_p", "min_p"], _number("a number from 0 to 1", lambda x: 0 <= x <= 1)),
    "temperature": _number("a number of at least 0", lambda x: x >= 0),
    "repetition_penalty": _number("a positive number", lambda x: x > 0),
    "length_penalty": _number("a number", lambda x: True),
    "early_stopping": ('True, False or "never"', lambda x: x if type(x) is bool or x == "never" else None),
    "bad_words_ids": ("a list of lists of tokens", _words),
}


def _checked(name: str, value: Any) -> Any:
    if name not in _CHECKS:
        return value
    wanted, check = _CHECKS[name]
    if (found := check(_plain(value))) is None:
        raise refusal(ValueError, f"{name} must be {wanted}, not {value!r:.80}.")
    return found


def _refuse_unsupported(merged: Mapping[str, Any], given: Mapping[str, Any], samples: bool) -> None:
    for name, value in merged.items():
        if name in _NAMES or _plain(value) in _IDLE.get(name, ()) or (name in _SAMPLING_ONLY and not samples):
            continue
        if name not in given:
            raise refusal(
                ValueError,
                f"the model's own setting {name}={value!r:.80} would change the answer, and is not supported. "
                f"Pass {name}=None to generate without it.",
            )
        close = difflib.get_close_matches(name, _NAMES, 1, 0.8)
        remedy = f"Did you mean {close[0]}?" if close else "Leave it out."
        raise refusal(TypeError, f"the setting {name} is not supported. {remedy}")


def resolve(own: Mapping[str, Any], given: Mapping[str, Any], count: Any, has_key: bool) -> Settings:
    """`given` over the model's `own` settings, or with a `count` over only those that it needs to start."""
    if count is None:
        own = {"top_k": _TOP_K, **own}
        for pair in (("max_length", "max_new_tokens"), ("min_length", "min_new_tokens")):
            own = {name: x for name, x in own.items() if name not in pair or given.keys().isdisjoint(pair)}
    elif type(count := _plain(count)) is not int or not 1 <= count <= 2**30:
        raise refusal(
            ValueError,
            f"count must be a Python integer from 1 to 2**30, not {count!r}. Under jit, use static_argnums=2.",
        )
    elif rivals := [name for name in ("max_new_tokens", "max_length") if given.get(name) is not None]:
        raise refusal(TypeError, f"count and {rivals[0]} both set the length. Give one of them.")
    else:
        own = {name: own[name] for name in own.keys() & _STRUCTURE} | {"max_new_tokens": count}
        given = {name: x for name, x in given.items() if name != "max_new_tokens"}
    merged = {name: value for name, value in {**own, **given}.items() if value is not None}
    settings = Settings(**{name: _checked(name, value) for name, value in merged.items() if name in _NAMES})

    if given.get("do_sample") is None:
        asks = any(given.get(name) is not None for name in ("temperature", "top_k", "top_p", "min_p"))
        settings.do_sample = has_key or asks or (settings.do_sample and given.get("num_beams") in (None, 1))
    if type(settings.temperature) is float and settings.temperature == 0:
        settings.do_sample = False
    for name in ("top_p", "repetition_penalty"):
        if type(value := getattr(settings, name)) is float and value == 1:
            setattr(settings, name, None)
    _refuse_unsupported(merged, given, settings.do_sample)
    _refuse_conflicts(settings, has_key)
    return settings


def _refuse_conflicts(settings: Settings, has_key: bool) -> None:
    if settings.do_sample and settings.num_beams > 1:
        raise refusal(ValueError, "beam search does not sample. Pass do_sample=False, or num_beams=1.")
    if settings.do_sample and not has_key:
        raise refusal(
            TypeError,
            "these settings, or the model's own, ask for sampling, which needs a key. "
            "Pass key=murni.random.key(seed), or do_sample=False for the likeliest tokens.",
        )
    if not settings.do_sample and settings.num_return_sequences > settings.num_beams:
        raise refusal(
            ValueError,
            f"num_return_sequences={settings.num_return_sequences} needs as many beams, or a key to sample with.",
        )
