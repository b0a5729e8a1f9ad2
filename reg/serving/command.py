"""`reg serve`: checks its options, and serves from this process or from Ray."""

import errno
import os
import socket
import sys
from functools import partial

from reg.errors import InputError
from reg.runtime.hosts import is_loopback
from reg.runtime.placement import Placement
from reg.runtime.storage import Location
from reg.serving.access import KEY
from reg.serving.settings import Settings

LARGE_INDEX_BYTES = 2**30
"""An index larger than this is served on Ray, where each shard gets its own process."""


def run(settings: Settings, host: str, port: int, placement: Placement) -> None:
    if not (is_loopback(host) or settings.keys.filters or settings.no_auth):
        raise InputError(f"--host {host}: others could reach this; set {KEY}, or add --no-auth if a proxy guards it")
    if not (port and placement.cluster) or placement.executor == "local":
        port = _free_port(host, port)
    url = f"http://{f'[{host}]' if ':' in host else host}:{port}"
    announce = partial(
        print, f"Serving {url}/v1 as the model `reg`. The chat page is {url}/", file=sys.stdout, flush=True
    )

    config = settings.config.serve
    replicas = max(config.min_replicas, config.max_replicas or 1, config.shard_replicas, config.ingress_replicas)
    if not placement.uses_ray(is_large=replicas > 1 or settings.run.index_bytes > LARGE_INDEX_BYTES):
        from reg.serving.local import serve_locally

        return serve_locally(settings, host, port, announce)

    from reg.serving.deployments.deploy import serve_on_ray

    if isinstance(settings.search, Location):
        from reg.search.documents import check_documents

        check_documents(settings.search)  # here, and not later in a replica
    serve_on_ray(settings, host, port, placement, announce)


def _free_port(host: str, port: int) -> int:
    """Check that the port is free, and return it. Port 0 means any."""
    try:
        with socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET) as trial:
            return int(trial.getsockname()[1])
    except OSError as error:
        option = "--port" if error.errno in (errno.EADDRINUSE, errno.EACCES) else "--host"
        raise InputError(
            f"cannot listen on {host}:{port} ({os.strerror(abs(error.errno or 0))}); choose another {option}"
        ) from None
