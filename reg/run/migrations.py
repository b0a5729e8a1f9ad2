"""Brings what an earlier release stored up to today's format, in memory. The run's files stay as they are."""

import hashlib
from collections.abc import Callable
from typing import Any

import numpy as np

from reg.run.manifest import FORMAT

Stored = dict[str, Any]
_DEFAULT_MESSAGE_SHA256 = "c822660ac3c897e1fa1102693e045f02da058cc143ff37e746319702016294e7"
"""Of the one crisis message that formats 2 and 3 stored if the operator set none."""


def _from_1(manifest: Stored) -> Stored:
    """Format 2 can remove conversations."""
    return {"removed": [], "removed_digests": []} | manifest


def _from_2(manifest: Stored) -> Stored:
    """Format 3 can be tuned."""
    return {"tunings": []} | manifest


def _from_3(manifest: Stored) -> Stored:
    """Format 4 says how its text was redacted, and has a crisis reply for each kind of risk."""
    # `reg index` raised a manifest's format without adding the keys that it did not use.
    manifest = _from_2(_from_1(manifest))
    config = dict(manifest["config"])
    message = config.get("crisis", {}).get("message") or ""
    if hashlib.sha256(message.encode()).hexdigest() == _DEFAULT_MESSAGE_SHA256:
        del config["crisis"]
    manifest.pop("prompt_version", None)  # it was always 1, and a new prompt would be a new format
    # A run that was trained in format 1 has no data.redact, and nothing in it was redacted.
    return manifest | {"config": config, "redaction": int(config["data"].get("redact", False))}


def _from_4(manifest: Stored) -> Stored:
    """Format 5 may name its generator's base model instead of holding it, and its index may keep the user's columns.

    Three limits cut an LLM's answers short, so they are unset where they had their old defaults.
    """
    config = {name: dict(value) if isinstance(value, dict) else value for name, value in manifest["config"].items()}
    for section, key, default in (
        ("llm", "max_tokens", 256),
        ("llm", "timeout_seconds", 50),
        ("serve", "timeout_seconds", 60),
    ):
        if config.get(section, {}).get(key) == default:
            del config[section][key]
    return manifest | {"config": config}


def _from_5(manifest: Stored) -> Stored:
    """In format 6, poor pairs are left out, and G1 reads exemplars, with the messages that they answered."""
    config = dict(manifest["config"])
    for section, earlier in (
        ("data", {"min_empathy": None}),
        ("g1", {"exemplar_dropout": 1, "hindsight": 0}),
        ("joint", {"hindsight": 0}),
        ("prompt", {"exemplar_message_tokens": 0}),
    ):
        config[section] = earlier | config[section]
    return manifest | {"config": config}


def _from_6(manifest: Stored) -> Stored:
    """Format 7 may hold its generator as a GGUF file, leave a distant exemplar unread, and prompt in plain words."""
    return manifest


_STEPS: dict[int, Callable[[Stored], Stored]] = dict(
    enumerate((_from_1, _from_2, _from_3, _from_4, _from_5, _from_6), start=1)
)


def migrate_manifest(manifest: Stored) -> Stored:
    for version in range(manifest["format"], FORMAT):
        manifest = _STEPS[version](manifest) | {"format": version + 1}
    return manifest


def migrate_planner(weights: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Before format 3, a planner knew no emotion's polarity and had no head for affect. Before 6, it had no scale."""
    width, emotions = weights["emotion_weight"].shape
    defaults = {"polarity": np.zeros(emotions), "affect": np.zeros((width + 1, 0)), "scale": np.ones(1)}
    return {name: value.astype(np.float32) for name, value in defaults.items()} | weights
