"""`reg serve` on Ray: deploys the application, waits for a signal, drains, and takes it down."""

import os
import time
from collections.abc import Callable
from contextlib import suppress

from reg.errors import InputError, JobError
from reg.generation.writers import endpoint
from reg.runtime.placement import Placement
from reg.runtime.progress import say
from reg.serving.settings import Settings

_PATIENCE_SECONDS = 120


def serve_on_ray(settings: Settings, host: str, port: int, placement: Placement, on_ready: Callable[[], None]) -> None:
    config = settings.config.serve
    with placement.open_ray((config.max_replicas or config.min_replicas) * config.threads) as executor:
        executor.require_shared(settings.run.layout.manifest, str(settings.run.folder))
        executor.allocate(config.min_replicas, config.threads)
        from ray import serve

        from reg.serving.deployments.application import NAME, application

        if executor.is_cluster:
            if settings.llm and os.environ.get(endpoint.KEY):
                say(f"{endpoint.KEY} is not sent to the cluster: set it in the environment of its nodes")
            status = serve.status()
            if NAME in status.applications:
                raise InputError(f"this cluster has an application named {NAME}; remove it, or use `serve deploy`")
            if status.proxies:
                say("Ray Serve runs on this cluster already, and keeps its own host and port if they differ from these")
        app = application(settings, sum(node.cores for node in executor.nodes()))
        say("Loading the run")
        try:
            serve.start(http_options={"host": host, "port": port}, logging_config={"enable_access_log": False})
            ingress = serve.run(app, name=NAME)
            while not all(ingress.broadcast("can_reply").results(timeout_s=_PATIENCE_SECONDS)):
                time.sleep(0.1)
            with suppress(KeyboardInterrupt):
                on_ready()
                while NAME in serve.status().applications:
                    time.sleep(5)
                raise JobError("the application was removed from the cluster")
            say("Finishing the requests in hand")
            with suppress(TimeoutError):
                ingress.broadcast("drain").results(timeout_s=settings.deadline_seconds + 5)
        except (RuntimeError, TimeoutError) as error:
            cause = str(error).strip().rpartition("\n")[2]
            raise JobError(f"the service failed: {cause}") from None
        finally:
            if executor.is_cluster:
                serve.delete(NAME)
            else:
                serve.shutdown()
