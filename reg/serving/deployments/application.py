"""The Ray Serve application: how many replicas each deployment has, and what they reserve."""

from typing import Any

import ray
from ray import serve

from reg.errors import InputError
from reg.runtime.memory import WORKER_ENVIRONMENT
from reg.serving.deployments.generation import Generation
from reg.serving.deployments.ingress import Ingress
from reg.serving.deployments.shards import ShardServer, shares_of
from reg.serving.settings import Settings

NAME = "reg"
_SHARDS_GPUS = 0.2


def application(settings: Settings, cores: int | None = None) -> serve.Application:
    """Bind the shard, generation and ingress deployments. `cores` replaces the number of CPUs that Ray reports."""
    config = settings.config.serve
    shard_count = len(settings.run.shards)
    resources = ray.cluster_resources() if ray.is_initialized() else {}
    gpu_count = int(resources.get("GPU", 0))
    replicas_on_gpus = int(1 / config.gpus) * (gpu_count - 1) + int((1 - _SHARDS_GPUS) / config.gpus)
    capacity = replicas_on_gpus if gpu_count else int(cores or resources.get("CPU", 1)) // config.threads
    if gpu_count and config.min_replicas > capacity:
        raise InputError(f"serve.min_replicas: {gpu_count} GPUs hold {capacity} replicas beside the shards; lower it")
    max_replicas = config.max_replicas or max(capacity, config.min_replicas)

    def deployment(kind: type, name: str, cpus: int, gpus: float, **options: Any) -> Any:
        environment = WORKER_ENVIRONMENT | {"OMP_NUM_THREADS": str(cpus or 1), "TOKENIZERS_PARALLELISM": "false"}
        return serve.deployment(
            kind,
            name=name,
            ray_actor_options={
                "num_cpus": cpus,
                "num_gpus": gpus * bool(gpu_count),
                "runtime_env": {"env_vars": environment},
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
