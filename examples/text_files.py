"""Reading the text that an example trains on."""

import json
import sys
import unicodedata


def read_text(path):
    """The text of a UTF-8, UTF-16 or UTF-32 file, with one spelling of each accent and line end."""
    try:
        raw = path.read_bytes()
        text = raw.decode(json.detect_encoding(raw))  # Nothing in that is particular to JSON.
    except OSError as error:
        sys.exit(f"Cannot read {path}: {error.strerror}.")
    except UnicodeDecodeError as error:
        sys.exit(f"{path} cannot be decoded: byte {error.start} is not valid {error.encoding}. Save it as UTF-8.")
    if "\0" in text:
        sys.exit(f"{path} holds zero bytes, as binary files do. Save it as UTF-8 text.")
    if not text.strip():
        sys.exit(f"{path} is empty. Give a text to train on.")
    return unicodedata.normalize("NFC", text).replace("\r\n", "\n").replace("\r", "\n")
