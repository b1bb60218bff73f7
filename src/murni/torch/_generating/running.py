"""`generate` and `stream`: reading the prompts, and then one token after another.

Every program has static shapes and takes the lengths as numbers, so new lengths compile nothing. Choosing a token is a
program of its own, so new settings do not compile the model again. Inside `jit`, the same programs form one loop.
"""

import functools
import itertools
from collections.abc import Iterator, Mapping
from typing import Any

import murni
from murni import lax, random, tree
from murni import numpy as jnp
from murni.core import dtypes
from murni.core.array import Array, is_array_like
from murni.core.primitive import context
from murni.core.tracing import EAGER
from murni.primitives.effects import fail_where
from murni.torch._decoder import Cache, Decoder, Memory, counted
from murni.torch._generating.beams import BeamSearch
from murni.torch._generating.prompts import decoder_start, packed, tokens_and_mask
from murni.torch._generating.rules import Rules
from murni.torch._generating.sampling import Sampler, Stepwise
from murni.torch._generating.settings import Settings, refusal, resolve
from murni.transforms.jit.jitted import library_jit

_CHUNK = 256  # Tokens of a prompt that are read at once.
_LEAST_CACHE, _LEAST_SOURCE = 1024, 512  # Capacities in tokens. They grow fourfold.
_NEW_TOKENS = 20  # Where no setting gives a length, as in transformers.
_PROMPT_NAMES = ("input_ids", "input_features", "input_values", "pixel_values")


def _capacity(needed: int, least: int, limit: int | None) -> int:
    capacity = least
    while capacity < needed:
        capacity *= 4
    return limit if limit is not None and needed <= limit < capacity else capacity


def _widened(x: Array, width: Any, axis: int = -1) -> Array:
    return jnp.pad(x, [(0, width - size if own == axis % x.ndim else 0) for own, size in enumerate(x.shape)])


@library_jit
def _encode(decoder: Decoder, source: Array, mask: Array | None, length: Array | None) -> Memory:
    return decoder.encode(source, mask, length)


@functools.partial(library_jit, donate_argnums=[1])
def _read(
    decoder: Decoder, cache: Cache, history: Array, first: Array, end: Array, padding: Array, memory: Memory | None
) -> tuple[Array, Cache]:
    """Read one chunk of `history[:, :end]`, from `first` on."""
    slots = first + jnp.arange(counted(end - first, min(_CHUNK, history.shape[1])))
    return decoder.read(history[:, slots], slots, cache, padding=padding, end=end, memory=memory)


@functools.partial(library_jit, donate_argnums=[1])
def _advance(
    decoder: Decoder, cache: Cache, history: Array, end: Array, order: Any, padding: Array, memory: Memory | None
) -> tuple[Array, Cache]:
    """Read the last token of `history[:, :end]`, after the rows of the cache have followed their beams."""
    if order is not None:
        filled = jnp.arange(counted(end, history.shape[1]))
        cache = tree.map(lambda x: x.at[:, :, filled].set(x[:, :, filled][order]), cache)
    return decoder.read(history[:, end - 1, None], end[None] - 1, cache, padding=padding, memory=memory)


@library_jit
def _extend(search: Any, state: Any, logits: Array) -> Any:
    return search.extend(state, logits)


def _row_keys(key: Any, batch: int, copies: int) -> Array:
    """With a key for each prompt, each draws as it does alone with that key."""
    if not (isinstance(key, Array) or is_array_like(key)):
        raise refusal(TypeError, f"key must be a key, not {key!r:.80}. Make one with murni.random.key(seed).")
    key = key if getattr(key, "dtype", None) == dtypes.key else random.wrap_key_data(jnp.asarray(key))
    if key.ndim and key.shape != (batch,):
        raise refusal(ValueError, f"key must be one key, or one for each of {batch} prompts, not {key.type}.")
    rows = jnp.arange(batch * copies)
    if key.ndim:
        return murni.vmap(random.fold_in)(key[rows // copies], rows % copies)
    return murni.vmap(random.fold_in, (None, 0))(key, rows)


def _number(value: Any) -> Any:
    return None if value is None else jnp.asarray(value, jnp.float32)


class _Generation:
    """One call, with its arguments checked. Prompts are padded on the left, so that all rows end at one slot."""

    def __init__(self, model: Any, prompt: Any, count: Any, key: Any, given: dict[str, Any]) -> None:
        if not hasattr(model, "as_decoder"):
            raise refusal(
                TypeError,
                f"a {type(model).__name__} has no key/value cache. "
                "Give a model from murni.torch.load, or a Decoder from murni.torch.convert_decoder.",
            )
        if isinstance(prompt, Mapping):
            given, prompt = (
                {**prompt, **{name: x for name, x in given.items() if x is not None or name not in prompt}},
                None,
            )
        if prompt is None:
            prompt = next((given.pop(name) for name in _PROMPT_NAMES if name in given), None)
        mask = given.pop("attention_mask", None)
        self.decoder: Decoder = model.as_decoder()
        self.facts, self.is_traced, self.is_exact = self.decoder.settings, context.trace is not EAGER, count is not None
        self.settings = settings = resolve(self.facts["generation"], given, count, key is not None)
        if self.is_traced and settings.max_new_tokens is None:
            raise refusal(TypeError, "under jit, the length of the result must be known. Give max_new_tokens.")
        self.copies = settings.num_beams if settings.num_beams > 1 else settings.num_return_sequences
        self.memory: Memory | None = None
        if self.decoder.encoder is None:
            for name in ("decoder_input_ids", "language", "task"):
                if getattr(settings, name) is not None:
                    raise refusal(TypeError, f"{name} is for encoder-decoder models. Leave it out.")
            self.prompt, real = self.tokens(prompt, mask)
        else:
            self.memory, real = self.encoded(prompt, mask), None
            self.prompt = decoder_start(settings, self.memory.mask.shape[0], self.logits_after)
        self.lay_out(*packed(self.prompt, real, behind=False))
        self.search = self.chosen_search(key)

    def tokens(self, prompt: Any, mask: Any) -> tuple[Array, Array | None]:
        settings = self.settings
        is_padding = not self.is_exact and settings.pad_token_id not in settings.eos_token_id
        pad, vocabulary = settings.pad_token_id if is_padding else None, self.facts["vocabulary"]
        tokens, real = tokens_and_mask("the prompt", prompt, mask, settings.filler, pad)
        message = f"generate: the model has {vocabulary} tokens, and none numbered {{}}. Use its own tokenizer."
        is_unknown = (tokens < 0) | (tokens.astype(jnp.int64) >= vocabulary)
        fail_where(is_unknown if real is None else is_unknown & real, IndexError, message, tokens)
        return tokens, real

    def encoded(self, source: Any, mask: Any) -> Memory:
        if not self.facts["reads_tokens"]:
            if not (isinstance(source, Array) or is_array_like(source)):
                raise refusal(TypeError, f"the prompt must be an array from the model's processor, not {source!r:.80}.")
            if self.settings.language_codes:  # Whisper reads a fixed time, padding included.
                if source.shape[-1:] != (frames := 2 * self.facts["source_positions"],):
                    remedy = "Cut longer audio into pieces, and let the processor pad shorter audio."
                    raise refusal(ValueError, f"the model reads {frames} frames, not {tuple(source.shape)}. {remedy}")
            elif mask is not None:
                message = "generate: padded features are not supported for this model. Give each input alone."
                fail_where(jnp.asarray(mask) == 0, ValueError, message)
            return _encode(self.decoder, jnp.asarray(source), None, None)
        tokens, lengths = packed(*self.tokens(source, mask), behind=True)
        if (limit := self.facts["source_positions"]) is not None:
            message = f"generate: the prompt has {{}} tokens, and the encoder has {limit} positions. Shorten it."
            fail_where(lengths > limit, ValueError, message, lengths)
        if not self.is_traced:
            longest = int(lengths.max())
            tokens = _widened(tokens[:, :longest], _capacity(longest, _LEAST_SOURCE, limit))
        return _encode(self.decoder, tokens, jnp.arange(tokens.shape[1]) < lengths[:, None], lengths.max())

    def lay_out(self, tokens: Array, lengths: Array) -> None:
        """Decide how many tokens each row may get, and how much room that takes."""
        settings, limit = self.settings, self.facts["positions"]
        if settings.max_new_tokens is not None:
            self.most = jnp.full(lengths.shape, settings.max_new_tokens, jnp.int32)
        else:
            total = lengths + _NEW_TOKENS if settings.max_length is None else jnp.array(settings.max_length)
            if settings.max_length is not None and settings.language_codes:  # Whisper's leaves its first tokens out.
                total += lengths
            self.most = (total if limit is None else jnp.minimum(total, limit)) - lengths
            message = "generate: a prompt of {} tokens fills the greatest length, {}. Shorten it, or raise max_length."
            fail_where(self.most < 1, ValueError, message, lengths, lengths + self.most)
        if limit is not None:  # The last token is never read.
            message = (
                f"generate: a prompt of {{}} tokens and {{}} new ones exceed the model's {limit} positions. "
                "Shorten the prompt, or ask for fewer tokens."
            )
            fail_where(self.most - 1 > limit - lengths, ValueError, message, lengths, self.most)
        least = settings.min_length - lengths if settings.min_new_tokens is None else settings.min_new_tokens
        self.least = jnp.broadcast_to(jnp.asarray(least, jnp.int32), lengths.shape)
        if self.is_traced:
            self.start, self.width = tokens.shape[1], settings.max_new_tokens or 0
            capacity = self.start + self.width
        else:
            self.start, self.width = int(lengths.max()), int(self.most.max())
            capacity = self.capacity_after(self.start)
        self.history, self.padding = _widened(tokens[:, -self.start :], capacity), self.start - lengths
        if not self.facts["takes_padding"]:
            message = (
                "generate: padding changes the answers of this model, which counts positions from the start of the "
                "batch. Give prompts of one length together, without padding."
            )
            fail_where(self.padding > 0, ValueError, message)

    def capacity_after(self, end: int) -> int:
        """Room for `end` tokens and the next. It grows with the text, as most texts end long before they must."""
        limit = self.facts["positions"]
        return _capacity(end + 1, _LEAST_CACHE, limit and limit + 1)

    def repeated(self, arrays: Any) -> Any:
        """With a row for each beam or sample."""
        if self.copies == 1:
            return arrays
        return tree.map(lambda x: jnp.repeat(x, self.copies, axis=0) if x.ndim else x, arrays)

    def chosen_search(self, key: Any) -> Stepwise | BeamSearch:
        own: Settings = self.settings
        rules = Rules(
            jnp.asarray(self.start, jnp.int32),
            *self.repeated((self.padding, self.least, self.most)),
            ends=own.eos_token_id,
            penalty=_number(own.repetition_penalty),
            ngram=own.no_repeat_ngram_size,
            bad_words=tuple(word for word in own.bad_words_ids if len(word) > 1 or word[0] not in own.eos_token_id),
            suppressed=own.suppress_tokens,
            suppressed_first=own.begin_suppress_tokens,
            forced_first=own.forced_bos_token_id,
            forced_last=own.forced_eos_token_id,
        )
        if own.num_beams > 1:
            penalty, kept = _number(own.length_penalty), own.num_return_sequences
            return BeamSearch(rules, penalty, own.num_beams, kept, own.early_stopping, own.renormalize_logits)
        if not own.do_sample:
            return Stepwise(rules, None)
        keys = _row_keys(key, self.prompt.shape[0], self.copies)
        return Stepwise(
            rules, Sampler(keys, _number(own.temperature), own.top_k, *map(_number, (own.top_p, own.min_p)))
        )

    def read(
        self, cache: Cache, history: Array, end: Any, padding: Array, memory: Memory | None
    ) -> tuple[Array, Cache]:
        if self.is_traced:
            slots = jnp.arange(counted(end, history.shape[1]))
            return self.decoder.read(history[:, slots], slots, cache, padding=padding, memory=memory)
        for first in range(0, int(end), _CHUNK):
            bounds = jnp.asarray(first, jnp.int32), jnp.asarray(end, jnp.int32)
            logits, cache = _read(self.decoder, cache, history, *bounds, padding, memory)
        return logits, cache

    def logits_after(self, tokens: Array) -> Array:
        batch, length = tokens.shape
        capacity = length if self.is_traced else self.capacity_after(length)
        history, padding = _widened(tokens.astype(jnp.int32), capacity), jnp.zeros(batch, jnp.int32)
        return self.read(self.decoder.init_cache(batch, capacity), history, length, padding, self.memory)[0]

    def begin(self) -> tuple[Any, Cache]:
        """The state of the search after its first token, and the cache."""
        cache = self.decoder.init_cache(*self.history.shape)
        logits, cache = self.read(cache, self.history, self.start, self.padding, self.memory)
        logits, cache, history, self.memory = self.repeated((logits, cache, self.history, self.memory))
        return _extend(self.search, self.search.begin(history), logits), cache

    def proceed(self, carry: tuple[Any, Cache]) -> tuple[Any, Cache]:
        (state, cache), padding = carry, self.search.rules.padding
        if (limit := self.facts["positions"]) is not None and self.settings.max_new_tokens is None:
            padding = jnp.maximum(padding, state.end - limit)  # A long row that is done waits for the short ones.

        def advance(cache: Cache) -> tuple[Array, Cache]:
            return _advance(self.decoder, cache, state.history, state.end, state.order, padding, self.memory)

        def read_again(cache: Cache) -> tuple[Array, Cache]:
            return self.read(cache, state.history, state.end, padding, self.memory)

        if (switch := self.facts["frequency_switch"]) is None:
            logits, cache = advance(cache)
        elif self.is_traced:
            logits, cache = lax.cond((state.end - padding == switch + 1).any(), read_again, advance, cache)
        else:
            logits, cache = (read_again if (state.end - padding == switch + 1).any() else advance)(cache)
        return _extend(self.search, state, logits), cache

    def states(self) -> Iterator[Any]:
        state, cache = self.begin()
        for end in itertools.count(self.start + 1):
            yield state
            if not state.is_open:
                return
            if end == state.history.shape[1]:
                widened = functools.partial(_widened, width=self.capacity_after(end))
                state, cache = (
                    self.search.with_room(state, widened),
                    tree.map(functools.partial(widened, axis=2), cache),
                )
            state, cache = self.proceed((state, cache))

    def result(self) -> Array:
        if self.is_traced:
            state = lax.while_loop(lambda carry: carry[0].is_open, self.proceed, self.begin())[0]
        else:
            state = functools.reduce(lambda _, state: state, self.states())
        history, counts = self.search.answers(state)
        width = self.width if self.is_traced or self.is_exact else int(counts.max())
        new = _widened(history[:, self.start : self.start + width], width)
        new = jnp.where(jnp.arange(width) < counts[:, None], new, self.settings.filler)
        dtype = self.prompt.dtype if self.prompt.dtype.itemsize >= 4 else jnp.int32
        prompt = jnp.repeat(self.prompt, self.settings.num_return_sequences, axis=0)
        return jnp.concatenate([prompt.astype(dtype), new.astype(dtype)], axis=1)


def generate(
    decoder: Any,
    prompt: Any = None,
    count: int | None = None,
    *,
    attention_mask: Any = None,
    key: Array | None = None,
    **settings: Any,
) -> Array:
    """Each row of `prompt` with the tokens that follow it, by transformers' `settings` and the model's own.

    `prompt` is [batch, length] tokens, lists of tokens of any lengths, or what a tokenizer or a processor returns. A
    `key` samples. With `count`, exactly so many tokens follow, and the model's own settings are set aside.
    """
    return _Generation(decoder, prompt, count, key, {"attention_mask": attention_mask, **settings}).result()


def stream(
    decoder: Any,
    prompt: Any = None,
    count: int | None = None,
    *,
    attention_mask: Any = None,
    key: Array | None = None,
    **settings: Any,
) -> Iterator[Array]:
    """The new tokens of `generate`, [batch] at a time, each computed when it is asked for."""
    if context.trace is not EAGER:
        raise refusal(TypeError, "stream compiles its own steps, and cannot be traced. Under jit, use generate.")
    run = _Generation(decoder, prompt, count, key, {"attention_mask": attention_mask, **settings})
    if run.settings.num_beams > 1:
        raise refusal(
            ValueError, "beam search knows its tokens only at the end, so it cannot stream. Pass num_beams=1."
        )
    filler = jnp.asarray(run.settings.filler, jnp.int32)
    return (_latest(state, run.search.rules.start, filler) for state in run.states())


@library_jit
def _latest(state: Any, start: Array, filler: Array) -> Array:
    return jnp.where(state.counts == state.end - start, state.history[:, state.end - 1], filler)
