"""The service's Prometheus metrics. Every label comes from a fixed set, so none can hold what a client sent."""

from collections.abc import Iterator, Mapping

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, Metric

from reg.attributes.scores import THRESHOLD
from reg.safety.classifier import RISKS

_SECONDS = (0.01, 0.05, 0.1, 0.25, 0.5, 1, 2, 5, 10, 30, 60)


class Metrics:
    def __init__(self, replica: str | None = None) -> None:
        registry = self._registry = CollectorRegistry()
        self._replica = replica
        self.requests = Counter(
            "reg_requests", "Requests; 499 if the client left.", ["route", "status"], registry=registry
        )
        self.seconds = Histogram(
            "reg_request_seconds", "Time to the last byte.", ["route"], registry=registry, buckets=_SECONDS
        )
        self.crises = Counter("reg_crisis_replies", "Requests that the crisis screen answered.", registry=registry)
        self.risks = Counter("reg_risks", "Requests that showed a risk, by its kind.", ["kind"], registry=registry)
        for kind in RISKS:
            self.risks.labels(kind)  # so that an alert on an increase sees the first one
        self.withheld = Counter("reg_withheld_replies", "Replies replaced as harmful.", registry=registry)
        self._empathy = Histogram(
            "reg_reply_empathy",
            "The empathy of an LLM's replies.",
            registry=registry,
            buckets=(1.5, 2, 2.5, 3, 3.5, 4, 4.5),
        )
        self._harmful = Counter("reg_harmful_replies", "An LLM's replies that looked harmful.", registry=registry)
        self.degraded = Counter(
            "reg_degraded_replies", "Requests answered without a shard, or without their search.", registry=registry
        )
        self.queued = Gauge(
            "reg_queued_requests", "Requests with the generators, running or waiting.", registry=registry
        )
        self.replicas = Gauge("reg_generation_replicas", "Generation replicas that are up.", registry=registry)
        self.missing_shards = Gauge("reg_missing_shards", "Shards that do not answer.", registry=registry)

    def observe(self, scores: Mapping[str, float]) -> None:
        self._empathy.observe(scores["empathy"])
        self._harmful.inc(scores["harm"] >= THRESHOLD)

    def collect(self) -> Iterator[Metric]:
        """Yield the metrics, as a Prometheus collector does."""
        label = {"replica": self._replica} if self._replica else {}
        for metric in self._registry.collect():
            metric.samples = [sample._replace(labels=sample.labels | label) for sample in metric.samples]
            yield metric
