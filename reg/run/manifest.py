"""The manifest: what a run was made from, and which files it has."""

from pydantic import BaseModel

from reg.config.schema import Config
from reg.config.tuning import Method

FORMAT = 7
REDACTION = 2
"""The version of today's redactor. Version 1 knew only patterns, and left names."""


class Tuning(BaseModel):
    method: Method
    of_run: str
    """The id of the run that it started from."""
    intention: str | None = None
    """What the replies were tuned to bring the user to. It is only ever shown, even if it names a function."""


class Manifest(BaseModel):
    format: int
    run_id: str
    config: Config
    data_fingerprint: str
    taggers: list[str]
    """The taggers that made the training pairs' levels."""
    terms: dict[str, str]
    """Credit and terms of the data and the models that the run came from."""
    redaction: int
    """The version of the redactor that the training text went through, or 0 for none."""
    index_version: int
    shards: list[str]
    """The index's folders, relative to the run."""
    files: dict[str, int]
    """The size in bytes of each file that replying needs, to notice an incomplete copy."""
    removed: list[str]
    """The ids of conversations that were taken out of the index, and must stay out."""
    removed_digests: list[str]
    """Digests of those conversations and of their exchanges, to know them under other ids."""
    tunings: list[Tuning]
    """Each `reg tune` that led to this run, the earliest first."""

    @property
    def intention(self) -> str | None:
        return "; ".join(one.intention for one in self.tunings if one.intention) or None
