"""Turns a file, however it was compressed or encoded, into a stream of UTF-8 chunks."""

import bz2
import codecs
import gzip
import io
import itertools
import lzma
import zlib
from collections.abc import Iterator
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from _typeshed import WriteableBuffer

CHUNK_BYTES = 1 << 20

# UTF-32's little-endian mark begins with UTF-16's, so it comes first.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_NOT_TEXT = {
    b"PK\x03\x04": "a zip archive or a spreadsheet; unpack it, or save it as CSV",
    b"\x28\xb5\x2f\xfd": "compressed with zstd; pipe it through `zstd -dc`",
    b"\x89PNG": "a picture; paste the text itself",
    b"\xff\xd8\xff": "a picture; paste the text itself",
    b"%PDF-": "a PDF; paste the text itself",
}


class UnreadableError(Exception):
    """The file holds no text that can be read."""


class Chunks:
    """A file's text. Bytes that are not UTF-8 pass through, since everything that is looked for is ASCII."""

    def __init__(self, stream: io.BufferedIOBase) -> None:
        self._stream = stream
        self.damaged = False  # compressed data broke off; what came before is still read

    def __iter__(self) -> Iterator[bytes]:
        chunks = self._decompressed()
        first = next(chunks, b"")
        for magic, what in _NOT_TEXT.items():
            if first.startswith(magic):
                raise UnreadableError(f"it is {what}")
        if self.damaged and not first:
            raise UnreadableError("its compressed data is damaged")
        chunks = itertools.chain([first], chunks)
        if encoding := _wide_encoding(first):
            decoder = codecs.getincrementaldecoder(encoding)("replace")
            chunks = (decoder.decode(chunk).encode() for chunk in chunks)
        return chunks

    def _decompressed(self) -> Iterator[bytes]:
        head = self._stream.read(6)
        stream = _decompressor(head, io.BufferedReader(_Rejoined(head, self._stream)))
        chunk = bytearray()
        try:
            while piece := stream.read1(CHUNK_BYTES):
                chunk += piece
                if len(chunk) >= CHUNK_BYTES:
                    yield bytes(chunk)
                    chunk.clear()
        except (EOFError, zlib.error, lzma.LZMAError, OSError) as error:
            if isinstance(error, OSError) and error.errno is not None:
                raise  # the disk's fault, not the data's
            self.damaged = True
        yield bytes(chunk)


def whole_text(stream: io.BufferedIOBase, limit_bytes: int) -> str:
    """For a small file that is parsed in one piece."""
    data = bytearray()
    for chunk in Chunks(stream):
        data += chunk
        if len(data) > limit_bytes:
            raise UnreadableError(f"it is larger than {limit_bytes >> 20} MiB")
    try:
        text = data.decode()
    except UnicodeDecodeError:
        text = data.decode("cp1252", "replace")  # what Windows calls ANSI
    return text.lstrip("\ufeff").rstrip("\x1a\0 \t\r\n")


class _Rejoined(io.RawIOBase):
    """A stream with its first bytes put back, since a pipe cannot seek."""

    def __init__(self, head: bytes, rest: io.BufferedIOBase) -> None:
        self._head, self._rest = io.BytesIO(head), rest

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: "WriteableBuffer") -> int:
        return self._head.readinto(buffer) or self._rest.readinto(buffer)


def _decompressor(head: bytes, stream: io.BufferedReader) -> io.BufferedIOBase:
    if head.startswith(b"\x1f\x8b"):
        return gzip.GzipFile(fileobj=stream)
    if head.startswith(b"BZh") and head.endswith(b"1A"):
        return bz2.BZ2File(stream)
    return lzma.LZMAFile(stream) if head == b"\xfd7zXZ\x00" else stream


def _wide_encoding(start: bytes) -> str | None:
    for mark, encoding in _MARKS:
        if start.startswith(mark):
            return encoding
    sample = start[:4096]
    even, odd = sample[::2].count(0), sample[1::2].count(0)
    if abs(even - odd) > len(sample) / 4:
        return "utf-16-le" if odd > even else "utf-16-be"
    return None
