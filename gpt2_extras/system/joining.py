"""Starting JAX: checking its installation, joining a pod, and keeping compiled programs."""

import os
import re
import signal
import sys
import warnings
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

import jax

from tpu_utils import require

from . import chips, endings, hosts


def user_cache() -> Path:
    return Path(os.getenv("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))


def _may_be_tpu_pod() -> bool:
    """What the environment says. Where it is silent, only the VM's metadata server knows."""
    if os.getenv("TPU_PROCESS_BOUNDS", "").replace(" ", "") == "1,1,1":
        return os.getenv("MEGASCALE_NUM_SLICES", "") not in ("", "1")  # else: one worker, alone
    if os.getenv("MEGASCALE_NUM_SLICES", "") not in ("", "1"):
        return True  # several slices, even if each has one host
    if os.getenv("TPU_PROCESS_ADDRESSES_PATH"):
        return True  # JAX reads the list from that file
    if workers := os.getenv("TPU_PROCESS_ADDRESSES") or os.getenv("TPU_WORKER_HOSTNAMES"):
        return "," in workers  # Colab and Kaggle say "localhost"
    return "TPU_SKIP_MDS_QUERY" not in os.environ


def _join_pod(on_tpu: bool) -> None:
    """Connect to the other hosts: those that the environment names, or else the TPU's own."""
    address = os.getenv("JAX_COORDINATOR_ADDRESS")
    if jax.distributed.is_initialized() or not (address or (on_tpu and _may_be_tpu_pod())):
        return
    n = os.getenv("JAX_NUM_PROCESSES", "")
    i = os.getenv("JAX_PROCESS_ID", "")
    named = "JAX_COORDINATOR_ADDRESS=HOST:PORT, JAX_NUM_PROCESSES=N and JAX_PROCESS_ID=0 to N-1"
    valid = re.fullmatch(r".+:\d+ \d+ \d+", f"{address} {n} {i}") and int(i) < int(n)
    require(valid or not address, f"a pod needs all of {named}")
    print("Joining the hosts, if any: every worker must be started.", file=sys.stderr)
    on_sigterm = signal.getsignal(signal.SIGTERM)
    if address:
        jax.distributed.initialize(address, int(n), int(i), cluster_detection_method="deactivate")
    else:
        with suppress(ValueError, IndexError):  # JAX found no list of hosts: we may be alone
            jax.distributed.initialize()
    # jax.process_count() would start the TPU, after which a cluster cannot be left.
    is_joined = jax.distributed.is_initialized()
    if is_joined and (int(n) if address else endings.cluster().num_processes) == 1:
        # A cluster of one would keep SIGTERM, and a port on which the next command would abort us.
        jax.distributed.shutdown()
        with suppress(ValueError, TypeError):  # off the main thread, or the handler is not Python's
            signal.signal(signal.SIGTERM, on_sigterm)
    joined = jax.distributed.is_initialized() or hosts.host_count() == 1
    require(joined, f"JAX cannot find the other hosts: upgrade it, or set {named}")
    hosts.from_all_hosts(None)  # make the connections now, while no host is busy


def _keep_compiled_programs() -> None:
    """So that the next run starts sooner. If the folder cannot be written, no matter."""
    jax.config.update("jax_compilation_cache_dir", str(user_cache() / "jax_transformer"))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    warnings.filterwarnings("ignore", "Error .* persistent compilation cache")
    if "JAX_PERSISTENT_CACHE_ENABLE_XLA_CACHES" not in os.environ:
        # XLA's own caches for GPUs would go there too, and they do need to write.
        jax.config.update("jax_persistent_cache_enable_xla_caches", "none")


def initialize() -> None:
    """Before JAX's first computation: check the installation, and join the pod if there is one."""
    upgrade = 'run: pip install -U "jax[tpu]" (without a TPU: pip install -U jax)'
    require(jax.__version_info__ >= (0, 6, 2), f"JAX {jax.__version__} is too old; {upgrade}")
    on_tpu = chips.has_tpu() and os.getenv("JAX_PLATFORMS") != "cpu"
    on_cpu = f"this machine has a TPU, but JAX would use the CPU; {upgrade}"
    require(not on_tpu or find_spec("libtpu"), on_cpu)
    _join_pod(on_tpu)
    require(not on_tpu or jax.default_backend() == "tpu", on_cpu)
    if hosts.is_pod():
        endings.watch()
    # In a pod only host 0 would keep any, and CPU hosts can hang if only one loads its program.
    is_settled = jax.config.values["jax_compilation_cache_dir"] or jax.distributed.is_initialized()
    # These versions print a false warning of SIGILL for each program that a CPU loads.
    is_noisy = (0, 9, 1) <= jax.__version_info__ <= (0, 10, 1) and not on_tpu
    if not (is_settled or is_noisy):
        _keep_compiled_programs()
