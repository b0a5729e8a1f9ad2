"""The Ray Serve application: how many replicas each deployment has, and what they reserve."""

import sys
from typing import Any

import ray
from ray import serve

from reg.errors import InputError
from reg.runtime.memory import WORKER_ENVIRONMENT
from reg.runtime.ray_backend.allocation import Allocator
from reg.serving.deployments.generation import Generation
from reg.serving.deployments.ingress import Ingress
from reg.serving.deployments.shards import ShardServer, shares_of
from reg.serving.settings import Settings

NAME = "reg"
_SHARDS_GPUS = 0.2
_FIRST_WORKER_SECONDS = 1800
_ELASTIC_REPLICAS = 32
"""The default maximum on a cluster that can grow. It does so only if asked for more than it holds."""


def application(settings: Settings, cores: int | None = None) -> serve.Application:
    """Bind the shard, generation and ingress deployments. `cores` replaces the number of CPUs that Ray reports."""
    config = settings.config.serve
    shard_count = len(settings.run.shards)
    resources, heads = _cluster(config.threads)
    # Ray counts Apple Silicon as a GPU, which no engine of ours uses.
    gpu_count = int(resources.get("GPU", 0)) * (sys.platform != "darwin")
    replicas_on_gpus = int(1 / config.gpus) * (gpu_count - 1) + int((1 - _SHARDS_GPUS) / config.gpus)
    capacity = replicas_on_gpus if gpu_count else int(cores or resources.get("CPU", 1)) // config.threads
    if gpu_count and config.min_replicas > capacity and not heads:
        raise InputError(f"serve.min_replicas: {gpu_count} GPUs hold {capacity} replicas beside the shards; lower it")
    max_replicas = config.max_replicas or max(capacity, config.min_replicas, _ELASTIC_REPLICAS if heads else 1)
    off_the_head = {"label_selector": {"ray.io/node-id": f"!in({','.join(heads)})"}} if heads else {}

    def deployment(kind: type, name: str, cpus: int, gpus: float, **options: Any) -> Any:
        environment = WORKER_ENVIRONMENT | {"OMP_NUM_THREADS": str(cpus or 1), "TOKENIZERS_PARALLELISM": "false"}
        return serve.deployment(
            kind,
            name=name,
            ray_actor_options={
                "num_cpus": cpus,
                "num_gpus": gpus * bool(gpu_count),
                "runtime_env": {"env_vars": environment},
                **(off_the_head if kind is ShardServer else {}),
            },
            # Only replicas that reserve nothing overlap with their replacements, so a new run needs no spare node.
            max_surge_percent=0 if cpus or (gpus and gpu_count) else 100,
            health_check_period_s=1,
            graceful_shutdown_wait_loop_s=0.2,
            graceful_shutdown_timeout_s=settings.deadline_seconds,
            logging_config={"enable_access_log": False},
            **options,
        )

    # Shards and the ingress reserve no CPU: they are idle most of the time, and must fit beside the generators.
    gpus_per_shard = round(_SHARDS_GPUS / (shard_count * config.shard_replicas), 4)
    shards = []
    for number, share in enumerate(shares_of(settings.run)):
        shard = deployment(
            ShardServer,
            f"shard-{number}",
            0,
            gpus_per_shard,
            num_replicas=config.shard_replicas,
            max_ongoing_requests=64,
        )
        shards.append(shard.bind(share))
    scaling = {
        "min_replicas": config.min_replicas,
        "max_replicas": max_replicas,
        "target_ongoing_requests": config.target_requests,
        "upscale_delay_s": 2,
        "downscale_delay_s": config.downscale_seconds,
        "look_back_period_s": 4,
        "metrics_interval_s": 1,
    }
    generation = deployment(
        Generation,
        "generation",
        config.threads,
        config.gpus,
        autoscaling_config=scaling,
        max_ongoing_requests=2 * config.batch_size,
    ).bind(settings, shards)
    ingress = deployment(
        serve.ingress()(Ingress),
        "ingress",
        0,
        0,
        num_replicas=config.ingress_replicas,
        max_ongoing_requests=100 * config.max_queue,
    )
    return ingress.bind(settings, generation, shards)


def _cluster(threads: int) -> tuple[dict[str, float], list[str]]:
    """Return the cluster's resources, and the ids of its nodes with no CPUs, as a head has whose workers come and go.

    KubeRay submits the application before any worker exists, so wait for the first, which shows if they have GPUs.
    """
    if not ray.is_initialized():
        return {}, []
    if not ray.cluster_resources().get("CPU"):
        Allocator(_FIRST_WORKER_SECONDS).allocate(1, threads, gpu=False)
    heads = [node["NodeID"] for node in ray.nodes() if node["Alive"] and not node["Resources"].get("CPU")]
    return ray.cluster_resources(), sorted(heads)
