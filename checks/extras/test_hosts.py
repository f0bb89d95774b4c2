"""Starting on imagined machines, and signals. Nothing here makes a connection."""

import os
import re
import signal
from pathlib import Path
from unittest.mock import Mock

import jax
import pytest
from jax._src.compiler import get_compile_options
from support import TRAIN, refusal

import tpu_utils
from gpt2_extras.system import chips, hosts, joining
from tpu_utils import UserError


@pytest.fixture
def machine(monkeypatch):
    """Starts on an imagined machine, and gives the options of each attempt to join a pod."""
    joined = []

    def initialize(**options):
        joined.append(options)

    monkeypatch.setattr(jax.distributed, "initialize", initialize)

    def start(tpu, libtpu=True, backend="tpu", **environment):
        monkeypatch.setattr(
            os, "environ", environment | {"XDG_CACHE_HOME": os.environ["XDG_CACHE_HOME"]}
        )
        monkeypatch.setattr(chips, "has_tpu", lambda: tpu)
        monkeypatch.setattr(joining, "find_spec", lambda name: libtpu)
        monkeypatch.setattr(jax, "default_backend", lambda: backend)
        tpu_utils.initialize()
        return joined

    return start


@pytest.mark.parametrize(
    "facts, joins",
    [
        (dict(tpu=False), False),
        (dict(tpu=True, TPU_WORKER_HOSTNAMES="localhost"), False),  # Colab and Kaggle
        (dict(tpu=True, TPU_SKIP_MDS_QUERY="1"), False),
        (dict(tpu=True, JAX_PLATFORMS="cpu", backend="cpu"), False),
        (dict(tpu=True, TPU_WORKER_HOSTNAMES="a,b"), True),
        (dict(tpu=True, TPU_WORKER_HOSTNAMES="a,b", TPU_PROCESS_BOUNDS="1,1,1"), False),
        (dict(tpu=True, TPU_PROCESS_BOUNDS="1,1,1"), False),
        (dict(tpu=True, TPU_PROCESS_BOUNDS="2,2,1"), True),
        (dict(tpu=True, TPU_WORKER_HOSTNAMES="a", MEGASCALE_NUM_SLICES="1"), False),
        (dict(tpu=True, TPU_WORKER_HOSTNAMES="a", MEGASCALE_NUM_SLICES="2"), True),
        (dict(tpu=True, TPU_PROCESS_BOUNDS="1,1,1", MEGASCALE_NUM_SLICES="2"), True),
        (dict(tpu=True, TPU_SKIP_MDS_QUERY="1", TPU_PROCESS_ADDRESSES="a:1,b:1"), True),
        (dict(tpu=True, TPU_SKIP_MDS_QUERY="1", TPU_PROCESS_ADDRESSES_PATH="list"), True),
        (dict(tpu=True, TPU_PROCESS_ADDRESSES="localhost:1"), False),
        (dict(tpu=True), True),
    ],
)
def test_only_a_tpu_vm_looks_for_a_pod(machine, capsys, facts, joins):
    assert machine(**facts) == [{}] * joins
    assert ("every worker must be started" in capsys.readouterr().err) == joins


@pytest.mark.parametrize(
    "facts, remedy",
    [
        (dict(tpu=True, libtpu=False), r"jax\[tpu\]"),
        (dict(tpu=True, backend="cpu"), r"jax\[tpu\]"),
        (dict(tpu=False, JAX_COORDINATOR_ADDRESS="127.0.0.1:1"), "JAX_NUM_PROCESSES"),
    ],
)
def test_a_wrong_setup_gets_its_remedy(machine, facts, remedy):
    with pytest.raises(UserError, match=remedy):
        machine(**facts)


def test_an_old_jax_gets_its_remedy(monkeypatch):
    monkeypatch.setattr(jax, "__version_info__", (0, 4, 30))
    assert "pip install -U" in refusal(TRAIN)


def test_xlas_own_caches_stay_out_of_a_folder_that_may_be_read_only(machine, monkeypatch):
    monkeypatch.setattr(jax, "config", Mock(values={"jax_compilation_cache_dir": None}))
    machine(tpu=False)
    jax.config.update.assert_any_call("jax_persistent_cache_enable_xla_caches", "none")


@pytest.mark.parametrize("version, kept", [((0, 9, 0), 1), ((0, 10, 1), 0), ((0, 10, 2), 1)])
def test_no_programs_are_kept_where_loading_them_floods_stderr(machine, monkeypatch, version, kept):
    calls = []
    monkeypatch.setattr(jax, "__version_info__", version)
    monkeypatch.setattr(jax, "config", Mock(values={"jax_compilation_cache_dir": None}))
    monkeypatch.setattr(joining, "_keep_compiled_programs", lambda: calls.append(1))
    machine(tpu=False)
    assert len(calls) == kept


def test_a_tpu_is_told_from_googles_other_devices(tmp_path):
    for name, device, found in ("network", "0042", False), ("v5e", "0063", True):
        Path(name).mkdir()
        Path(name, "uevent").write_text(f"PCI_CLASS=FF0000\nPCI_ID=1AE0:{device}\n")
        assert chips.has_tpu(tmp_path) == found


@pytest.mark.parametrize("cores, rows, devices", [(2, 16, 2), (6, 16, 4), (64, 16, 8), (8, 7, 7)])
def test_cores_become_devices_that_divide_the_batch(monkeypatch, cores, rows, devices):
    settings = {"jax_num_cpu_devices": -1}
    fake = type("Config", (), {"values": settings, "update": staticmethod(settings.__setitem__)})
    monkeypatch.setattr(jax, "config", fake)
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(cores), raising=False)
    monkeypatch.setattr(os, "cpu_count", lambda: cores)
    monkeypatch.setenv("XLA_FLAGS", "--xla_force_host_platform_device_count=3")
    tpu_utils.use_cpu_cores(rows)
    assert settings == {"jax_num_cpu_devices": -1}
    monkeypatch.delenv("XLA_FLAGS")
    tpu_utils.use_cpu_cores(rows)
    assert settings == {"jax_num_cpu_devices": devices}


def test_a_jax_without_the_option_for_haste_still_runs(monkeypatch):
    monkeypatch.setattr(jax, "config", Mock(values={}))
    assert chips.hasty_compiler()(lambda: "ran")() == "ran" and not jax.config.update.called


def test_haste_lasts_only_for_its_block():
    def is_hasty():
        options = get_compile_options(1, 1).executable_build_options.debug_options
        return options.xla_backend_optimization_level == 0

    jax.config.update("jax_disable_most_optimizations", False)
    with tpu_utils.hasty_compiler():
        assert is_hasty() and jax.config.values["jax_disable_most_optimizations"] is True
    assert not is_hasty()
    jax.config.update("jax_disable_most_optimizations", True)  # as the other tests have it


@pytest.mark.skipif(not hasattr(signal, "SIGHUP"), reason="needs hang-ups")
@pytest.mark.parametrize("before, stops", [(lambda *_: None, True), (signal.SIG_IGN, False)])
def test_a_hang_up_stops_a_run_except_under_nohup(before, stops):
    original = signal.signal(signal.SIGHUP, before)
    with tpu_utils.stop_requests() as asked_to_stop:
        signal.raise_signal(signal.SIGHUP)
        assert asked_to_stop(1) == stops
    assert signal.signal(signal.SIGHUP, original) == before


def test_no_private_name_of_jax_is_imported_with_a_module():
    sources = Path(hosts.__file__).parent.parent.rglob("*.py")
    text = "".join(path.read_text("utf-8") for path in sources)
    assert not re.findall(r"(?m)^(?:from|import) jax\._.*", text)
