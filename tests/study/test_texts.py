import json
import random

import pyarrow.parquet
import pytest
from support.study import TEXT, save_model, tiny
from tokenizers import Tokenizer, models, pre_tokenizers, trainers

from quantemu.study import StudyError, texts
from quantemu.study.models import StoredModel
from quantemu.study.texts import cut_windows, load_text, tokenize_in_pieces

PASSAGES = ["He didn\u2019t say so.", "Two\nlines\u2028and more"]


@pytest.mark.parametrize(
    ("saved_as", "newline", "named"),
    [
        ("utf-8-sig", "\n", "gbk"),
        ("utf-8", "\r\n", None),
        ("utf-8", "\r", None),
        ("utf-16", "\r\n", None),
        ("cp1252", "\n", "cp1252"),
    ],
)
def test_text_files_as_people_save_them(tmp_path, saved_as, newline, named):
    (tmp_path / "saved.txt").write_text(TEXT, saved_as, newline=newline)
    assert load_text(tmp_path / "saved.txt", named) == TEXT


def test_an_encoding_is_never_guessed(tmp_path):
    (tmp_path / "saved.txt").write_text(PASSAGES[0], "cp1252")
    with pytest.raises(StudyError, match=r"saved\.txt: the byte 0x92 at offset 7 .*--encoding"):
        load_text(tmp_path / "saved.txt")


def test_a_column_is_read_and_its_markup_is_not(tmp_path):
    records = [{"id": number, "body": passage} for number, passage in enumerate(PASSAGES)]
    records.insert(1, {"id": 2, "body": None})
    (tmp_path / "a.jsonl").write_text("".join(json.dumps(r, ensure_ascii=False) + "\n\n" for r in records), "utf-8-sig")
    (tmp_path / "b.json").write_text(json.dumps(records, indent=1))
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), tmp_path / "c.parquet")
    for path in tmp_path.iterdir():
        assert load_text(path, column="body") == "\n\n".join(PASSAGES)
        with pytest.raises(StudyError, match="no column 'text'; choose from id, body"):
            load_text(path)
        with pytest.raises(StudyError, match="must hold text, but row 1 has 0"):
            load_text(path, column="id")


@pytest.mark.parametrize(
    ("name", "message"), [("a.jsonl", "line 2 is not valid JSON"), ("a.parquet", "as Parquet"), ("a.txt", "only for")]
)
def test_a_file_that_has_no_such_column(tmp_path, name, message):
    (tmp_path / name).write_text('{"text": "a"}\n{"text"')
    with pytest.raises(StudyError, match=message):
        load_text(tmp_path / name, column="text")


@pytest.mark.parametrize(
    "splitter", [pre_tokenizers.ByteLevel(), pre_tokenizers.Metaspace(split=False)], ids=["by word", "across words"]
)
def test_pieces_give_the_whole_texts_tokens(splitter, monkeypatch):
    words = random.Random(0).choices([*TEXT.split(), "  ", "\n\n", "12345", "\u5149\u5b66\u3002"], k=1500)
    text, tokenizer, lengths = " ".join(words), Tokenizer(models.BPE()), []
    tokenizer.pre_tokenizer = splitter
    tokenizer.train_from_iterator([text], trainers.BpeTrainer(vocab_size=150, show_progress=False))
    monkeypatch.setattr(texts, "_PIECE", 200)
    monkeypatch.setattr(texts, "_CONTEXT", 60)
    pieces = tokenize_in_pieces(lambda piece: lengths.append(len(piece)) or tokenizer.encode(piece).ids, text)
    assert [token for piece in pieces for token in piece] == tokenizer.encode(text).ids
    assert max(lengths) < 400


@pytest.mark.parametrize(
    ("model_type", "adds", "begins"), [("llama", True, 1), ("llama", False, 0), ("gemma", False, 1)]
)
def test_windows_start_with_the_begin_token_where_the_model_needs_one(tmp_path, model_type, adds, begins):
    windows = cut_windows(StoredModel(str(save_model(tiny(model_type), tmp_path, begin=adds))), TEXT, 32, None)
    assert windows.begin == begins
    assert [tokens[0] == 1 for tokens in windows.tokens] == [bool(begins)] * 5
    assert sum(len(tokens) - begins for tokens in windows.tokens) == len(TEXT)
