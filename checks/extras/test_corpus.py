"""Text files and token files."""

import gzip
import os
import tarfile
import threading
import zipfile
from pathlib import Path

import numpy as np
import pytest
from support import PLAYS, gutenberg, link, with_merges, write

import jax_transformer as jt
from gpt2_extras.text import text_files
from jax_transformer import Corpus, Tokenizer, UserError
from test_transformer import TINY

SAMPLE = "Wherefore, 罗密欧?\n\n  Café 🙂\n" * 3


def tokens_of(*paths, tokenizer=None, **options):
    corpus = Corpus(paths, tokenizer or Tokenizer(), **options)
    return corpus.read(0, len(corpus)).tolist()


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
def test_a_byte_order_mark_and_newlines_make_no_difference(encoding, newline):
    Path("a").write_bytes(("\ufeff" + SAMPLE.replace("\n", newline)).encode(encoding))
    assert tokens_of("a") == list(SAMPLE.encode())


@pytest.mark.parametrize(
    "encoding, text",
    [("gbk", "罗密欧"), ("cp1252", "Café"), ("cp932", "こんにちは"), ("utf-16-le", "Привет, a")],
)
def test_other_encodings_must_be_named(encoding, text):
    Path("old.txt").write_bytes(text.encode(encoding))
    with pytest.raises(UserError, match="old.txt.*--encoding the encoding that it was saved in"):
        tokens_of("old.txt")
    assert tokens_of("old.txt", encoding=encoding) == list(text.encode())


def test_an_encoding_that_is_named_is_obeyed():
    write("both", "为什么".encode("gbk"))  # these bytes are valid UTF-8 too
    assert tokens_of("both", encoding="gbk") == list("为什么".encode())


@pytest.mark.parametrize("length", [900, 2**18 - 5000, 600_000])
def test_only_the_book_between_project_gutenbergs_lines_is_read_and_all_of_ones_own(length):
    book, own = PLAYS[:length].strip() + "\n", "I read it at Project Gutenberg. " * 800
    whole = gutenberg(book)
    for text, expected in [
        (whole.replace("\n", "\r\n"), book),
        (f"{whole}\ufeff{whole}", book * 2),
        (whole + own, book + own),
        (own + whole, own + book),
        (whole + own + whole, book + own + book),
        (whole.split("Project Gutenberg's terms")[0] + own, book + own),  # it has no licence
        (own + whole[whole.index("***") :], own + book),  # or no header
    ]:
        write("a", text)
        assert bytes(tokens_of("a")).decode() == expected


@pytest.mark.parametrize("start", ["\0a", "a\0", "\0\0\0a"])
def test_a_nul_at_the_start_does_not_make_a_text_utf_16(start):
    write("a", start + "To be, or not to be.")
    with pytest.raises(UserError, match="not text in utf-8.*NULs"):
        tokens_of("a")


def test_pdfs_and_archives_are_not_text():
    Path("a.pdf").write_text("%PDF-1.4\nall of this is ASCII")
    Path("a.gz").write_bytes(gzip.compress(b"%PDF-1.4"))
    with zipfile.ZipFile("a.docx", "w") as zipped, tarfile.open("a.tar", "w") as tarred:
        zipped.write("text.txt"), tarred.add("text.txt")
    for name in "a.pdf", "a.gz", "a.docx", "a.tar":
        with pytest.raises(UserError, match=f"{name} is not text:"):
            tokens_of(name, encoding="latin-1")


def test_documents_are_sorted_and_parted_by_end_of_text():
    Path("f/sub").mkdir(parents=True)
    for name, text in {
        "sub/c": "c",
        "b": "b",
        "0": "",
        "a": "a",
        "az": "",
        ".DS_Store": "\0",
    }.items():
        Path("f", name).write_text(text)
    assert tokens_of("f", "f/a") == [97, 256, 98, 256, 99, 256, 97]


def test_reading_in_pieces_changes_no_token(monkeypatch):
    tokenizer = with_merges(("Ġ", "t"), ("h", "e"), ("Ġt", "he"), ("Ċ", "Ċ"), ("Ġ", "Ġ"))
    text = PLAYS[:20000].replace(".\n", ".<|endoftext|>  \n") + "你好<|endoftext|>" * 50
    Path("a").write_text(text, "utf-8")
    monkeypatch.setattr(text_files, "CHUNK", 61)
    assert tokens_of("a", tokenizer=tokenizer) == tokenizer.encode(text)


@pytest.mark.parametrize("offset", [0, 20007, 2**18 - 1, 600_001])
@pytest.mark.parametrize("rest", [b"", b"s end"])
def test_a_stray_byte_is_named_with_its_offset(offset, rest):
    write("stray", ("é" * (offset // 2) + "a" * (offset % 2)).encode() + b"\xe9" + rest)
    with pytest.raises(UserError, match=f"0xe9 at offset {offset}\\).*--encoding"):
        tokens_of("stray")


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="needs named pipes")
def test_a_pipe_is_read_like_a_file():
    os.mkfifo("pipe")
    for data in "Café".encode("latin-1"), gzip.compress("Café".encode("latin-1")):
        threading.Thread(target=write, args=("pipe", data)).start()
        assert tokens_of("pipe", encoding="latin-1") == list("Café".encode())


def test_a_picture_among_texts_gets_the_advice_to_name_them():
    write("book/chapter.txt", "words")
    for picture in b"\x89PNG\r\n", b"GIF89a\0\0":
        write("book/cover", picture)
        with pytest.raises(UserError, match=r"book.cover.*move it out of book"):
            tokens_of("book")


@pytest.mark.parametrize("target", ["..", "link", "nowhere"])
def test_a_link_in_a_loop_is_named(target):
    write("f/sub/a", "a")
    link(target, "f/sub/link")
    with pytest.raises(UserError, match="link is a link.*loop"):
        tokens_of("f")


def test_token_files_are_mapped_and_checked():
    ids = np.array([5, 256, 7], "<u2").tobytes()
    header = np.array([20240520, 1, 3] + [0] * 253, "<i4").tobytes()
    files = dict(
        nano=ids, llmc=header + ids, cut=header + ids[:4], odd=ids[:5], big=b"\1\1", no=b""
    )
    for name, data in files.items():
        Path(f"{name}.bin").write_bytes(data)
    assert tokens_of("nano.bin", "llmc.bin") == [5, 256, 7, 5, 256, 7]
    for name, cause in (
        ("cut", "whole"),
        ("odd", "whole"),
        ("no", "whole"),
        ("big", "big.bin has id 257"),
    ):
        with pytest.raises(UserError, match=cause):
            tokens_of(f"{name}.bin")


@pytest.mark.parametrize("dtype, most", [("<u4", 257), ("<i8", 257), ("<u4", 128_000)])
def test_wide_ids_in_a_bin_are_refused_by_their_width(dtype, most):
    np.random.default_rng(0).integers(most, size=101).astype(dtype).tofile("wide.bin")
    with pytest.raises(UserError, match=f"{8 * int(dtype[-1])}-bit.*npy"):
        tokens_of("wide.bin")


def test_a_small_alphabet_is_not_taken_for_wide_ids():
    ids = np.random.default_rng(0).integers(2, size=400).astype("<u2")
    ids.tofile("bits.bin")
    assert tokens_of("bits.bin") == ids.tolist()


@pytest.mark.parametrize("dtype", ["u1", "<u2", ">i4", "<i8", "<u8"])
def test_npy_files_take_any_integer_dtype(dtype):
    np.save("a.npy", np.array([5, 255, 7], dtype))
    assert tokens_of("a.npy") == [5, 255, 7]


@pytest.mark.parametrize(
    "ids, cause",
    [
        (np.array([1, -1]), "id -1"),
        (np.array([2**32 + 1]), "id 4294967297"),
        (np.ones(3), "float64"),
        (np.ones((2, 2), int), "one row"),
        (np.array([{}]), "a.npy"),
    ],
)
def test_an_npy_file_of_anything_else_is_refused(ids, cause):
    np.save("a.npy", ids)
    with pytest.raises(UserError, match=cause):
        tokens_of("a.npy")


def test_ids_of_characters_are_refused_without_unpickling():
    write("letters/train.bin", np.arange(40, dtype="<u2"))
    write("letters/meta.pkl", b"not even a pickle")
    with pytest.raises(UserError, match="meta.pkl.*give the text"):
        tokens_of("letters/train.bin")


def test_thousands_of_shards_need_few_open_files():
    resource = pytest.importorskip("resource")
    for i in range(2000):
        write(f"shards/{i:04}.bin", np.array([i % 256, 1], "<u2"))
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, limits[1]))
    try:
        assert tokens_of("shards")[::2] == [i % 256 for i in range(2000)]
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


def test_a_corpus_reads_like_an_array():
    write("more.bin", np.arange(200, dtype="<u2"))
    ids, starts_b = np.r_[list(PLAYS[5000:9000].encode()), :200], np.array([0, 3980, 4080])
    corpus = Corpus(["text.txt", "more.bin"], Tokenizer())
    expected = jt.windows(TINY, ids[10:4100], starts_b)
    np.testing.assert_equal(jt.windows(TINY, corpus[10:][:4090], starts_b), expected)
    assert (
        len(Corpus("text.txt", Tokenizer())) == len(Corpus(Path("text.txt"), Tokenizer())) == 4000
    )
