"""Which of a folder's files suit the job. A file that was named by itself always does."""

from collections.abc import Sequence

from .corpus import Source
from .formats import is_binary
from .records import TABLES
from .text_files import first_bytes, suffix_of
from .token_files import is_token_file


def _rank(source: Source, fields: Sequence[str], encoding: str) -> int:
    """The higher, the better it suits a template of these fields, or with none plain training."""
    suffix = suffix_of(source.path)
    if is_token_file(source.path):
        return 0 if fields else 2
    says_text = suffix in (".txt", *TABLES) or encoding.lower().startswith(("utf-16", "utf-32"))
    if not says_text and is_binary(first_bytes(source.path)):
        if suffix in (".parquet", ".arrow"):  # surely the data: a README must not take its place
            return 1 if fields else 2
        return 1 if suffix == ".xlsx" else 0
    wants_tables = set(fields) != {"line"}
    if not fields or (suffix in TABLES) == wants_tables:
        return 2
    return 0 if wants_tables and not all(map(str.isdecimal, fields)) else 1


def suitable(sources: list[Source], fields: Sequence[str], encoding: str) -> list[Source]:
    """The best kind in each folder. If that is no good either, reading it will say why."""
    ranks = {source: _rank(source, fields, encoding) for source in sources if source.folder}
    best: dict[object, int] = {}
    for source, rank in ranks.items():
        best[source.folder] = max(rank, best.get(source.folder, 0))
    return [s for s in sources if not s.folder or ranks[s] == best[s.folder]]
