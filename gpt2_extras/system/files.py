"""Reading files that may be damaged, and writing files that a kill cannot damage."""

import errno
import io
import json
import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from tpu_utils import UserError, require

Pieces = list[Any]  # a file's content: strings, bytes and arrays, to be written end to end
_PARSING_ERRORS = (
    ValueError, LookupError, TypeError, AttributeError, ArithmeticError, RecursionError
)  # fmt: skip


class DamagedFile(UserError):
    """A file is not what it should be, through no mistake in the command."""

    def __init__(self, path: Path, cause: object, remedy: str = "restore it from a copy") -> None:
        self.problem = f"{path} is missing or damaged ({cause})"
        super().__init__(f"{self.problem}: {remedy}")


def require_no_pointer(head: bytes, name: object) -> None:
    """`head` is how the file begins."""
    is_pointer = re.match(rb"version https://git-lfs\.github\.com/spec/v1\r?\noid ", head)
    remedy = "install Git LFS, and run `git lfs pull` in its folder"
    require(not is_pointer, f"{name} is only a Git LFS pointer to the real file: {remedy}")


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Whatever goes wrong in parsing a file is the file's fault: say so."""
    with suppress(OSError), open(path, "rb") as file:
        require_no_pointer(file.read(64), path)
    try:
        yield
    except UserError:
        raise
    except FileNotFoundError as error:
        raise DamagedFile(path, error) from None
    except OSError as error:  # the disk's fault, and it may pass
        raise UserError(f"cannot read {path} ({error.strerror or error}): try again") from None
    except _PARSING_ERRORS as error:
        raise DamagedFile(path, error) from None


def read_json(path: Path) -> dict[str, Any]:
    with reading(path):
        return dict(json.loads(path.read_bytes()))


def require_same(
    problem: str, wanted: dict[str, Any], found: dict[str, Any], remedy: str = ""
) -> None:
    for key in wanted | found:
        want, have = wanted.get(key, "absent"), found.get(key, "absent")
        require(want == have, f"{problem}: {key} is {have}, not {want}{remedy}")


def write_files(folder: Path, files: dict[str, Pieces]) -> None:
    """Write all files under other names, then rename them in order. A rename is all or nothing."""
    unharmed = "any earlier save is unharmed"
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for name, pieces in files.items():
            with open(folder / f"{name}.tmp", "wb") as file:
                file.writelines(p.encode() if isinstance(p, str) else p for p in pieces)
                file.flush()
                os.fsync(file.fileno())
    except OSError as error:
        for name in files:
            with suppress(OSError):
                (folder / f"{name}.tmp").unlink()
        problem = f"cannot write to {folder} ({error.strerror}); {unharmed}"
        raise UserError(f"{problem}: make room, or choose another --out") from None
    for name in files:
        try:
            os.replace(folder / f"{name}.tmp", folder / name)
        except PermissionError as error:  # Windows cannot replace a file that is open
            problem = f"cannot replace {folder / name} ({error.strerror}); {unharmed}"
            raise UserError(f"{problem}: close the program that has it open") from None


def _lock(file: io.FileIO) -> bool:
    """Gives False if another process has the lock. Some file systems have none."""
    try:
        if sys.platform == "win32":
            import msvcrt

            msvcrt.locking(file.fileno(), msvcrt.LK_NBLCK, 1)
        else:
            os.lockf(file.fileno(), os.F_TLOCK, 0)
        return os.path.samestat(os.fstat(file.fileno()), os.stat(file.name))  # it was not removed
    except OSError as error:
        return error.errno not in (errno.EACCES, errno.EAGAIN, errno.ENOENT)


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Make `folder`, and keep other processes out. If nothing is put there, leave no trace."""
    path = folder / ".lock"
    made = [new for new in (path, *path.parents) if not os.path.lexists(new)]
    write_files(folder, {})
    may_write = all(os.access(p, os.W_OK) for p in (folder, path) if p.exists())
    remedy = "allow that, or copy it to a place of your own, and give that as --out"
    require(may_write, f"you may not write to {folder}: {remedy}")
    with io.FileIO(str(path), "a") as file:
        require(_lock(file), f"another run is writing to {folder}: end it, or use another --out")
        before = set(folder.iterdir())
        try:
            yield
        finally:
            if sys.platform == "win32":  # it removes no file that is open, ours or another run's
                file.close()
            with suppress(OSError):
                for new in made if set(folder.iterdir()) == before else []:
                    new.rmdir() if new.is_dir() else new.unlink()
