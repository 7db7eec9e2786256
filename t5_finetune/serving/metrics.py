"""What /metrics shows. No label holds anything that a client wrote."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

_SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120)


class Metrics:
    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self.requests = Counter(
            "t5_requests", "Completion requests by status; 499 if the client left", ["status"], registry=registry
        )
        self.seconds = Histogram(
            "t5_request_seconds", "From a request's arrival to its last byte", buckets=_SECONDS, registry=registry
        )
        self.prompt_tokens = Counter("t5_prompt_tokens", "Tokens read", registry=registry)
        self.completion_tokens = Counter("t5_completion_tokens", "Tokens written", registry=registry)
        self.cut_prompts = Counter("t5_cut_prompts", "Prompts cut at --max-source-length", registry=registry)
        self.held = Gauge("t5_texts_held", "Texts that count toward --max-queue", registry=registry)
        self.running = Gauge("t5_texts_running", "Texts that are being decoded", registry=registry)
        self.compiled = Gauge("t5_compiled_shapes", "Shapes that have been compiled", registry=registry)
