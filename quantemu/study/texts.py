"""Reading a study's text, and cutting it into windows of tokens."""

import json
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import transformers
from numpy.typing import NDArray

from quantemu.io.errors import listing
from quantemu.io.text import read_text
from quantemu.study.errors import StudyError, reading
from quantemu.study.models import StoredModel, loading_from

TEXT_LIMIT = 64 << 20
DEFAULT_WINDOW = 512
_PIECE = 1 << 15  # characters that are tokenized at a time
_CONTEXT = 1 << 10  # characters on each side of a cut, beyond which it changes no token
_CUTS_TRIED = 64
_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")


class Windows(NamedTuple):
    tokens: list[NDArray[np.int32]]
    length: int  # of all but perhaps the last
    begin: int  # how many tokens at the start of each are not the text's


def load_text(path: Path, encoding: str | None = None, column: str | None = None) -> str:
    """Return plain text as it is, or one column of JSON Lines or Parquet with a blank line between the rows."""
    suffix = path.suffix.lower()
    with reading(path):
        if suffix == ".parquet":
            return _join(_parquet_values(path, column or "text"))
        text = read_text(path, TEXT_LIMIT, encoding)
        if suffix in _JSON_SUFFIXES:
            return _join(_json_values(text, column or "text", suffix == ".json" and text.lstrip().startswith("[")))
        if column is not None:
            raise StudyError(f"column (--column) is only for .parquet and {', '.join(_JSON_SUFFIXES)} files")
        return text


def _join(values: Iterable[object]) -> str:
    texts, size = [], 0
    for row, value in enumerate(values, 1):
        if value is None:  # a row with no text
            continue
        if not isinstance(value, str) or value != value.encode(errors="replace").decode():
            raise StudyError(f"the column must hold text, but row {row} has {value!r:.60}")
        texts.append(value.replace("\r\n", "\n").replace("\r", "\n"))
        if (size := size + len(value) + 2) > TEXT_LIMIT:
            raise StudyError(f"the column is longer than the limit of {TEXT_LIMIT >> 20} MiB")
    return "\n\n".join(texts)


def _no_column(column: str, columns: Iterable[str], where: str) -> StudyError:
    return StudyError(f"{where} has no column {column!r}; choose from {listing(columns)} with column (--column)")


def _json_values(text: str, column: str, is_array: bool) -> Iterator[object]:
    for number, line in enumerate([text] if is_array else text.split("\n"), 1):
        try:
            records = json.loads(line if is_array else f"[{line}]")
        except (ValueError, RecursionError) as error:
            raise StudyError(f"{'it' if is_array else f'line {number}'} is not valid JSON: {error}") from None
        for record in records:
            if isinstance(record, dict) and column not in record:
                raise _no_column(column, record, "a record" if is_array else f"line {number}")
            yield record[column] if isinstance(record, dict) else record


def _parquet_values(path: Path, column: str) -> Iterator[object]:
    import pyarrow.parquet

    with path.open("rb") as stream, loading_from("it as Parquet"):
        file = pyarrow.parquet.ParquetFile(stream)
        if column not in file.schema_arrow.names:
            raise _no_column(column, file.schema_arrow.names, "it")
        for batch in file.iter_batches(batch_size=256, columns=[column]):
            yield from batch.column(0).to_pylist()


def tokenize_in_pieces(encode: Callable[[str], list[int]], text: str) -> Iterator[list[int]]:
    """Yield the tokens of the whole text, of which a tokenizer would hold hundreds of bytes for each.

    A piece is tokenized after some of the text before it, and ends only where what follows changes no token.
    """

    def is_clean(cut: int) -> bool:
        before = encode(text[cut - _CONTEXT : cut])
        return encode(text[cut - _CONTEXT : cut + _CONTEXT])[: len(before)] == before

    start, end = 0, _PIECE
    while start < len(text):
        # Inside a run of digits or letters, the tokens can depend on where the run began.
        spaces = (at for at in range(end, min(end + _PIECE, len(text))) if text[at].isalnum() != text[at - 1].isalnum())
        cut = len(text) if end >= len(text) else next(filter(is_clean, islice(spaces, _CUTS_TRIED)), None)
        if cut is not None:
            context = max(start - _CONTEXT, 0)
            yield encode(text[context:cut])[len(encode(text[context:start])) :]
            start = cut
        end = max(start, end) + _PIECE


def _begin_tokens(tokenizer: Any, config: Any, sample: str) -> list[int]:
    """Return what the tokenizer puts before a text. Gemma is lost without its begin token, which not all copies add."""
    bare, whole = (tokenizer(sample, add_special_tokens=added, verbose=False)["input_ids"] for added in (False, True))
    added: list[int] = next((whole[:at] for at in range(len(whole)) if whole[at : at + len(bare)] == bare), [])
    begin = tokenizer.bos_token_id if tokenizer.bos_token_id is not None else getattr(config, "bos_token_id", None)
    return [begin] if not added and "gemma" in config.model_type and begin is not None else added


def cut_windows(model: StoredModel, text: str, window: int | None, max_tokens: int | None) -> Windows:
    """Cut a text into windows that don't overlap. Each starts with the begin token, if the model needs one."""
    config = model.config.get_text_config()
    longest = max(getattr(config, "max_position_embeddings", None) or 0, 0)
    if longest and window and window > longest:
        raise StudyError(f"window must be at most the model's {longest} positions, got {window}")
    window = window or min(DEFAULT_WINDOW, longest or DEFAULT_WINDOW)
    with loading_from(model.source):
        tokenizer = transformers.AutoTokenizer.from_pretrained(model.source, trust_remote_code=False)
    begin = _begin_tokens(tokenizer, config, text[:_CONTEXT])
    if window <= len(begin):
        raise StudyError(f"window must be more than the {len(begin)} tokens that start each, got {window}")
    pieces = tokenize_in_pieces(
        lambda piece: tokenizer(piece, add_special_tokens=False, verbose=False)["input_ids"], text
    )
    tokens = np.fromiter(islice(chain.from_iterable(pieces), max_tokens), np.int32)
    step = window - len(begin)
    windows = [
        np.concatenate([np.array(begin, np.int32), tokens[at : at + step]]) for at in range(0, len(tokens), step)
    ]
    windows = [found for found in windows if len(found) > 1]
    if not windows:
        raise StudyError(f"nothing to predict: the tokenizer of {model.source} finds {len(tokens)} tokens in the text")
    return Windows(windows, window, len(begin))
