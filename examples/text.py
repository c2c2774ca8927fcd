"""Reads the text that train_gpt.py learns from, and shows the text that it writes."""

import codecs
import re
import sys
import sysconfig
from pathlib import Path


def read_text(path: Path | None, length: int) -> bytes:
    """The text's bytes. Exits with a message unless they fill a sequence and its next byte."""
    if path is None:
        library = Path(sysconfig.get_path("stdlib"))
        name = f"Python's library in {library}"
        text = b"".join(source.read_bytes() for source in sorted(library.glob("*.py")))
    else:
        name = str(path)
        try:
            text = narrow_wide_unicode(path.read_bytes())
        except OSError as error:
            sys.exit(f"Cannot read {name}: {error.strerror}. Name a text file, or none at all.")
    text = re.sub(rb"\r\n?", b"\n", text)
    if not text.strip():
        sys.exit(f"{name} is empty. Name a file with more than {length} bytes of text.")
    if len(text) <= length:
        sys.exit(
            f"{name} has only {len(text)} bytes, but --length {length} needs {length + 1}. "
            "Name a longer file, or lower --length."
        )
    print(f"Text: {name}, {len(text):,} bytes")
    return text


def narrow_wide_unicode(text: bytes) -> bytes:
    """Turns UTF-16 and UTF-32, whose bytes are largely zeros, into UTF-8, and drops its mark."""
    # UTF-32 goes first, since its little-endian mark starts with that of UTF-16.
    if text.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        return text.decode("utf-32", "replace").encode()
    if text.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return text.decode("utf-16", "replace").encode()
    return text.removeprefix(codecs.BOM_UTF8)


def paragraphs(text: bytes) -> list[bytes]:
    """Splits the text at blank lines. Each paragraph ends with one line break."""
    parts = re.split(rb"^[ \t\f]*(?:\n|\Z)", text, flags=re.MULTILINE)
    return [part.removesuffix(b"\n") + b"\n" for part in parts if part]


def printable(text: bytes) -> str:
    """A young model emits broken UTF-8 and control codes, which must not reach the terminal."""
    decoded = text.decode("utf-8", "replace").replace("\r\n", "\n")
    shown = "".join(c if c.isprintable() or c in "\n\t" else "?" for c in decoded)
    encoding = sys.stdout.encoding or "utf-8"
    return shown.encode(encoding, "replace").decode(encoding)
