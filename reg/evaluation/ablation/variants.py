"""The ablation's variants, each defined as changes to the user's config."""

from collections.abc import Sequence
from typing import Any

from reg.config.loading import flatten, validated
from reg.config.schema import Config
from reg.errors import InputError, unknown

FULL = "full"
_UNTRAINED = {"joint.teacher": "none"} | {f"retriever.{term}_weight": 0 for term in ("level", "feeling", "clash")}
VARIANTS: dict[str, dict[str, Any]] = {
    FULL: {},
    "no-retrieval": _UNTRAINED | {"prompt.exemplars": 0, "rerank.exemplars": 0},
    "random": _UNTRAINED | {"retriever.random": True},
    "semantic": _UNTRAINED,
    "no-attributes": {"prompt.levels": False, "retriever.level_weight": 0},
    "no-token-scores": {"joint.teacher": "none"},
    "no-augmentation": {"joint.swap_probability": 0},
}


def variants_of(config: Config, only: Sequence[str]) -> dict[str, Config]:
    """Return each variant's config. Full REG is always included, since the others are measured against it."""
    if config.task != "replies" or config.joint.teacher == "none" or not config.prompt.exemplars:
        raise InputError(
            "an ablation starts from full REG; use task=replies, a joint.teacher and prompt.exemplars above 0"
        )
    if unknown_name := next((name for name in only if name not in VARIANTS), None):
        raise unknown("variant", unknown_name, VARIANTS)
    return {
        name: validated(Config, flatten(config.model_dump()) | changes)
        for name, changes in VARIANTS.items()
        if not only or name in (FULL, *only)
    }
