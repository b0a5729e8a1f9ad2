"""The settings that every deployment of a service receives. Ray keeps a copy of them, so they hold no secret."""

from dataclasses import dataclass, replace
from typing import Self

from reg.config.replying import ReplyConfig
from reg.errors import InputError
from reg.generation.writers.endpoint import Endpoint
from reg.run.run import Run
from reg.search.places import SearchSource
from reg.serving.access import Keys

_DEADLINE_SECONDS = 60


@dataclass(frozen=True)
class Settings:
    run: Run
    config: ReplyConfig
    llm: Endpoint | None
    search: SearchSource | None
    keys: Keys
    no_auth: bool
    """Answer other machines even without a key."""

    @classmethod
    def of(
        cls, run: Run, config: ReplyConfig, llm: Endpoint | None, search: SearchSource | None, no_auth: bool
    ) -> Self:
        """Check that the run can be served this way, and take the API keys' digests from the environment."""
        if config.serve.mode != "guide" and not llm:
            raise InputError(f"the {config.serve.mode} mode is for an LLM's replies; add --llm-url and --llm-model")
        if search:
            run.check_can_search(llm is not None)
        return cls(run, config, llm and replace(llm, retries=0), search, Keys.from_environment(), no_auth)

    @property
    def deadline_seconds(self) -> float:
        return self.config.serve.timeout_seconds or (self.config.llm.timeout_seconds if self.llm else _DEADLINE_SECONDS)
