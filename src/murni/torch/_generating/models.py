"""The base of a loaded or ported model that generates text."""

import abc
from collections.abc import Mapping
from typing import Any, NoReturn

from murni import nn
from murni.core.source import at, user_source
from murni.torch._decoder import Decoder
from murni.torch._errors import ConversionError
from murni.torch._generating.running import generate, stream


class Generating(nn.Module):
    """A language model that also reads tokens into a key/value cache, with the same weights."""

    @abc.abstractmethod
    def decoder_parts(self) -> tuple[Mapping[str, Any], Mapping[str, Any]]:
        """What `Decoder.of` takes."""

    def refuse(self, *cause: str) -> NoReturn:
        raise ConversionError(f"{' '.join(cause)}{at(user_source())}")

    def as_decoder(self) -> Decoder:
        return Decoder.of(*nn.inference_mode(self).decoder_parts())

    def generate(self, *args: Any, **settings: Any) -> Any:
        """`murni.torch.generate` for this model."""
        return generate(self, *args, **settings)

    def stream(self, *args: Any, **settings: Any) -> Any:
        """`murni.torch.stream` for this model."""
        return stream(self, *args, **settings)
