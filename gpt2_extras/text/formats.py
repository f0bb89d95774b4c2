"""Files that are not text, by how they begin, and what to do about each."""

import re
import shlex
from pathlib import Path

_OTHERS = (  # PDFs, archives, office files and pictures
    rb"%PDF-|PK\x03\x04|\x1f\x8b|BZh\d1AY|\xfd7zXZ|7z\xbc\xaf|Rar!\x1a|\(\xb5/\xfd|\xd0\xcf\x11\xe0"
    rb"|(?s:.{257})ustar *\x00|{\\rtf1|\x89PNG|\xff\xd8\xff"
)
_TO_JSON = ".to_json('data.jsonl', orient='records', lines=True)"
_TABLES = {  # how it begins -> its name, the packages that read it, and the Python that converts it
    rb"PAR1\x15": ("Parquet", "pandas pyarrow", "pandas.read_parquet(sys.argv[1])" + _TO_JSON),
    rb"ARROW1\0\0": ("Arrow", "pandas pyarrow", "pandas.read_feather(sys.argv[1])" + _TO_JSON),
    rb"\xff\xff\xff\xff(?s:..)\0\0": (
        "Arrow",
        "pandas pyarrow",
        "pyarrow.ipc.open_stream(open(sys.argv[1], 'rb')).read_pandas()" + _TO_JSON,
    ),
}
_EXCEL = (
    "Excel",
    "pandas openpyxl",
    "pandas.read_excel(sys.argv[1], dtype=str, na_filter=False).to_csv('data.csv', index=False)",
)


def why_not_text(head: bytes, name: str) -> str:
    """Empty, unless the file's first bytes are those of a format that we know."""
    tables = _TABLES | ({rb"PK\x03\x04": _EXCEL} if Path(name).suffix.lower() == ".xlsx" else {})
    for start, (kind, packages, code) in tables.items():
        if re.match(start, head):
            imports = ", ".join(["sys", *packages.split()])
            command = f'python -c "import {imports}; {code}" {shlex.quote(name)}'
            return (
                f"{name} is {kind}, not text; `pip install {packages}`, and convert it: {command}"
            )
    return f"{name} is not text: unpack it, or save it as .txt" if re.match(_OTHERS, head) else ""


def is_binary(head: bytes) -> bool:
    """UTF-16 and UTF-32 have NULs too, but begin with a byte order mark."""
    is_marked = head.startswith((b"\xff\xfe", b"\xfe\xff", b"\0\0\xfe\xff"))
    return bool(re.match(_OTHERS, head)) or (b"\0" in head and not is_marked)
