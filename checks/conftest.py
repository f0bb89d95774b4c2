"""Every check has a folder of its own, with a text in it, and leaves no process behind."""

import os
import signal
from pathlib import Path

import pytest
from processes import PLAYS, kill_all

os.environ["JAX_PLATFORMS"] = "cpu"
os.environ.setdefault("HF_HOME", str(Path.home() / ".cache/huggingface"))
# A background job or nohup ignores these signals, and the processes under test would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)
if hasattr(signal, "SIGHUP"):
    signal.signal(signal.SIGHUP, signal.SIG_DFL)


@pytest.fixture(autouse=True)
def private_folder(tmp_path, tmp_path_factory, monkeypatch):
    monkeypatch.chdir(tmp_path)
    cache = os.getenv("CHECKS_CACHE") or tmp_path_factory.getbasetemp() / "cache"
    monkeypatch.setenv("XDG_CACHE_HOME", str(cache))  # for compiled programs
    Path("text.txt").write_text(PLAYS[5000:25000])
    yield
    kill_all()
