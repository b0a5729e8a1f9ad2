"""The one place that starts or joins Ray. A Ray started here stays on loopback and stops with the command."""

import os
import secrets
import signal
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path
from typing import IO

from joblib import cpu_count

from reg.errors import InputError
from reg.runtime.memory import WORKER_ENVIRONMENT
from reg.runtime.progress import diverting_output, say

_LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"

# Ray reads these when it is imported.
_PRIVATE_RAY = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # despite its name, this keeps Linux on 127.0.0.1 too
    "GLOO_SOCKET_IFNAME": _LOOPBACK,
    "NCCL_SOCKET_IFNAME": _LOOPBACK,
    "RAY_ENABLE_AUTO_CONNECT": "0",  # or a stray call after shutdown would start a Ray without these guards
    "RAY_TRAIN_ENABLE_PREEMPTION_WATCHER": "0",
    "RAY_AUTH_MODE": "token",
    # A private Ray has no dashboard. Ray Train asks it for its own state, and would wait for it after each round.
    "RAY_API_SERVER_ADDRESS": "http://127.0.0.1:0",
    # Nobody could read these without a dashboard, and each of Ray's processes would wake to gather them.
    "RAY_enable_metrics_collection": "0",
    "RAY_task_events_report_interval_ms": "0",
    "RAY_event_stats": "0",
}
_MAX_TEMP_BYTES = 32
"""Ray adds 70 bytes to its temporary folder's path to name a socket, and a socket's path is limited to 103."""


class Connection:
    """A connection to the cluster at `address`, or else to a private Ray. Ray's output goes to a log file."""

    def __init__(self, address: str | None, workers: int, stack: ExitStack) -> None:
        self._address = address
        self._workers = workers
        self._stack = stack
        self.private = address is None
        """Whether this process starts Ray itself, on this machine alone."""
        self.log: IO[str] | None = None

    def open(self) -> None:
        if self.log:
            return
        enter = self._stack.enter_context
        if self.private:
            os.environ.update(_PRIVATE_RAY, RAY_AUTH_TOKEN=secrets.token_hex(32))
            if len(os.fsencode(os.environ.get("RAY_TMPDIR") or tempfile.gettempdir())) > _MAX_TEMP_BYTES:
                os.environ["RAY_TMPDIR"] = "/tmp"
        self.log = enter(tempfile.NamedTemporaryFile("w", 1, prefix="reg-ray-", suffix=".log", delete=False))  # noqa: SIM115
        say(f"{'Starting' if self.private else 'Joining'} Ray; its output goes to {self.log.name}")
        enter(diverting_output(self.log))
        import ray

        self._stack.callback(ray.shutdown)
        if self._address:
            _join(self._address)
        else:
            _start(enter(tempfile.TemporaryDirectory(prefix="reg-home-")), self._workers)
        signal.signal(signal.SIGTERM, signal.default_int_handler)  # Ray's own handler aborts with a stack dump


def _start(home: str, workers: int) -> None:
    """Start a private Ray, with `home` as a temporary home folder that holds an empty cluster config.

    Without such a config, Ray contacts cloud metadata addresses to learn which cloud it runs on.
    """
    import ray

    Path(home, "ray_bootstrap_config.yaml").write_text("{}")
    real_home = str(Path.home())
    os.environ["HOME"] = home
    try:
        ray.init(
            address="local",
            num_cpus=max(cpu_count(), workers) + 2,  # with no CPUs to spare, Ray Data's own tasks would wait forever
            include_dashboard=False,
            object_store_memory=2**28,  # data moves through storage, not through the object store
            runtime_env={"env_vars": WORKER_ENVIRONMENT | {"HOME": real_home}},
        )
    finally:
        os.environ["HOME"] = real_home


def _join(address: str) -> None:
    import ray

    try:
        ray.init(address=address, runtime_env={"env_vars": WORKER_ENVIRONMENT})
    except (ConnectionError, ValueError):
        raise InputError(f"no Ray cluster answers at {address}; check --address and RAY_ADDRESS") from None
