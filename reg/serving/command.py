"""`reg serve`: deploys the application, waits for a signal, drains, and takes it down."""

import errno
import os
import socket
import sys
import time
from contextlib import suppress

from reg.cluster.session import connect
from reg.errors import InputError, JobError
from reg.generation import endpoint
from reg.progress import say
from reg.run import MANIFEST
from reg.serving.settings import KEY, Settings, is_loopback
from reg.storage import Location

_PATIENCE_SECONDS = 120


def run(settings: Settings, host: str, port: int, address: str | None) -> None:
    if not (is_loopback(host) or settings.key_digest or settings.no_auth):
        raise InputError(f"--host {host}: others could reach this; set {KEY}, or add --no-auth if a proxy guards it")
    if isinstance(settings.search, Location):
        from reg.search.documents import Documents

        Documents(settings.search, timeout_seconds=1)  # so that bad ones are refused here, and not in a replica
    own, out = settings.config.serve, sys.stdout
    if not (port and (address or os.environ.get("RAY_ADDRESS"))):
        port = _free(host, port)
    with connect(address, (own.max_replicas or own.min_replicas) * own.threads) as cluster:
        cluster.require_shared(settings.run.folder / MANIFEST, str(settings.run.folder))
        cluster.crew(own.min_replicas, own.threads)
        from ray import serve

        from reg.serving.app import NAME, application

        if not cluster.private and settings.llm and os.environ.get(endpoint.KEY):
            say(f"{endpoint.KEY} is not sent to the cluster: set it in the environment of its nodes")
        if not cluster.private and NAME in serve.status().applications:
            raise InputError(f"this cluster has an application named {NAME}; remove it, or use `serve deploy`")
        app = application(settings, sum(node.cores for node in cluster.nodes()))
        say("Loading the run")
        try:
            serve.start(http_options={"host": host, "port": port}, logging_config={"enable_access_log": False})
            ingress = serve.run(app, name=NAME)
            while not ingress.can_reply.remote().result(timeout_s=_PATIENCE_SECONDS):
                time.sleep(0.1)
            http = serve.context._get_global_client().http_config  # a cluster that ran Serve already keeps its own
            url = f"http://{f'[{http.host}]' if ':' in http.host else http.host}:{http.port}"
            with suppress(KeyboardInterrupt):
                print(f"Serving {url}/v1 as the model `reg`. The chat page is {url}/", file=out, flush=True)
                while NAME in serve.status().applications:
                    time.sleep(5)
                raise JobError("the application was removed from the cluster")
            say("Finishing the requests in hand")
            with suppress(TimeoutError):
                ingress.drain.remote().result(timeout_s=own.timeout_seconds + 5)
        except (RuntimeError, TimeoutError) as error:
            cause = str(error).strip().rpartition("\n")[2]
            raise JobError(f"the service failed: {cause}") from None
        finally:
            if cluster.private:
                serve.shutdown()
            else:
                serve.delete(NAME)


def _free(host: str, port: int) -> int:
    """Port 0 means any."""
    try:
        with socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET) as trial:
            return int(trial.getsockname()[1])
    except OSError as error:
        option = "--port" if error.errno in (errno.EADDRINUSE, errno.EACCES) else "--host"
        raise InputError(
            f"cannot listen on {host}:{port} ({os.strerror(abs(error.errno or 0))}); choose another {option}"
        ) from None
