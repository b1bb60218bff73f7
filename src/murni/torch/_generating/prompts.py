"""Prompts of different lengths as one array, and the tokens that an encoder-decoder starts from."""

from collections.abc import Callable
from typing import Any

import numpy as np

from murni import numpy as jnp
from murni.core import dtypes
from murni.core.array import Array, is_array_like
from murni.primitives.effects import fail_where
from murni.torch._generating.settings import Settings, refusal


def _rectangle(name: str, rows: Any, fill: int) -> tuple[Array, Array | None]:
    """An array, or lists that are padded on the left, and then which of its elements were given."""
    if isinstance(rows, list | tuple) and rows and all(isinstance(x, list | tuple) or np.ndim(x) == 1 for x in rows):
        lengths = [len(row) for row in rows]
        if len(set(lengths)) > 1 and min(lengths):
            gaps = [max(lengths) - length for length in lengths]
            padded = [jnp.pad(jnp.asarray(row), (gap, 0), constant_values=fill) for row, gap in zip(rows, gaps)]
            return jnp.stack(padded), jnp.arange(max(lengths)) >= jnp.array(gaps)[:, None]
        if min(lengths):
            return jnp.stack([jnp.asarray(row) for row in rows]), None
    if not isinstance(rows, Array) and (isinstance(rows, list | tuple) or not is_array_like(rows)):
        raise refusal(
            TypeError if isinstance(rows, str) or rows is None else ValueError,
            f"{name} must be [batch, length] tokens, or a list of lists of tokens with none empty, not {rows!r:.80}. "
            "For a text, give tokenizer([text]).",
        )
    return jnp.asarray(rows), None


def tokens_and_mask(name: str, given: Any, mask: Any, filler: int, pad: int | None) -> tuple[Array, Array | None]:
    """[batch, length] tokens, and which of them count. Without a `mask`, all do that are not `pad`."""
    tokens, real = _rectangle(name, given, filler)
    if tokens.ndim != 2 or not tokens.size or not dtypes.is_integer(tokens.dtype):
        raise refusal(ValueError, f"{name} must be [batch, length] tokens, not {tokens.type}.")
    if mask is not None:
        found = _rectangle("attention_mask", mask, 0)[0]
        if real is not None and [*map(len, mask)] != [*map(len, given)]:
            raise refusal(ValueError, f"each row of attention_mask must be as long as that of {name}.")
        if found.shape != tokens.shape:
            raise refusal(
                ValueError, f"attention_mask must have the shape of {name}, {tokens.shape}, not {found.type}."
            )
        fail_where((found != 0) & (found != 1), ValueError, "generate: attention_mask must be 0 or 1, not {}.", found)
        real = found != 0 if real is None else real & (found != 0)
    elif pad is not None:
        real = tokens != pad if real is None else real & (tokens != pad)
    if real is not None:
        message = f"generate: row {{}} of {name} is nothing but padding. Give it a token, or an attention_mask."
        fail_where(~real.any(1), ValueError, message, jnp.arange(tokens.shape[0]))
    return tokens, real


def packed(tokens: Array, real: Array | None, behind: bool) -> tuple[Array, Array]:
    """The tokens that count moved together, with zeros before or `behind` them, and how many each row has."""
    tokens = tokens.astype(jnp.int32)
    if real is None:
        return tokens, jnp.full(tokens.shape[0], tokens.shape[1], jnp.int32)
    order = jnp.argsort((real != behind).astype(jnp.int32), axis=1, stable=True)
    return jnp.take_along_axis(jnp.where(real, tokens, 0), order, 1), real.sum(1, dtype=jnp.int32)


def _language_token(settings: Settings, name: Any) -> int:
    code = settings.language_codes.get(str(name).lower(), str(name).lower().strip("<|>"))
    if (token := settings.lang_to_id.get(f"<|{code}|>")) is None:
        codes = ", ".join(sorted(own.strip("<|>") for own in settings.lang_to_id))
        raise refusal(ValueError, f"the model knows no language {name!r}. Give one of {codes}.")
    return token


def _spoken_start(settings: Settings, batch: int, next_logits: Callable[[], Array]) -> list[Any]:
    """What follows Whisper's first token: the language, the task and that there are no timestamps."""
    language, task, tasks = settings.language, settings.task, settings.task_to_id or {}
    forced = (settings.forced_decoder_ids or []) if language is None and task is None else []
    if [place for place, _ in forced] != [*range(1, len(forced) + 1)]:
        raise refusal(ValueError, f"forced_decoder_ids must fill the places from 1 on, and is {forced}.")
    tokens: list[Any] = [token for _, token in forced]
    if language is not None:
        names = language if isinstance(language, list | tuple) else [language] * batch
        if len(names) != batch:
            raise refusal(ValueError, f"language has {len(names)} entries for {batch} inputs. Give one, or one each.")
        tokens = [jnp.array([_language_token(settings, name) for name in names])]
    elif settings.lang_to_id and (not tokens or tokens[0] is None):
        known = jnp.array(sorted(settings.lang_to_id.values()))
        tokens[:1] = [known[next_logits()[:, known].argmax(-1)]]
    if task is not None and task not in tasks:
        raise refusal(ValueError, f"task must be one of {', '.join(tasks)}, not {task!r}.")
    if task is not None or (language is not None and tasks):
        tokens.append(tasks[task or "transcribe"])
    if not tokens or isinstance(tokens[-1], Array) or tokens[-1] != settings.no_timestamps_token_id:
        tokens.append(settings.no_timestamps_token_id)
    return [token for token in tokens if token is not None]


def decoder_start(settings: Settings, batch: int, logits_after: Callable[[Array], Array]) -> Array:
    """The [batch, length] tokens that an encoder-decoder goes on from."""
    if (settings.language is not None or settings.task is not None) and not settings.lang_to_id:
        raise refusal(ValueError, "this model has no languages or tasks to choose from. Leave language and task out.")
    first = settings.bos_token_id if settings.decoder_start_token_id is None else settings.decoder_start_token_id
    if settings.decoder_input_ids is not None:
        tokens, real = tokens_and_mask("decoder_input_ids", settings.decoder_input_ids, None, 0, None)
        if real is not None or tokens.shape[0] != batch:
            raise refusal(ValueError, f"decoder_input_ids must be {batch} rows of one length, one for each input.")
        if first is not None and not settings.language_codes:  # Whisper's may start with earlier text.
            message = f"generate: decoder_input_ids must start with decoder_start_token_id, {first}. Put it first."
            fail_where(tokens[:, 0] != first, ValueError, message)
        return tokens
    if first is None:
        raise refusal(ValueError, "the model names no token to start from. Pass decoder_start_token_id.")
    start = jnp.full((batch, 1), first)
    rest = _spoken_start(settings, batch, lambda: logits_after(start)) if settings.language_codes else []
    return jnp.stack([jnp.broadcast_to(jnp.asarray(token), (batch,)) for token in (first, *rest)], 1)
