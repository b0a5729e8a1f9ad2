"""Loading a config from a preset or a YAML file, with KEY=VALUE overrides."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar, get_args

import yaml
from pydantic import ValidationError

from reg.config.reading import assignments
from reg.config.replying import ReplyConfig
from reg.config.schema import Config, TrainingConfig
from reg.config.section import Section
from reg.config.training import OWN_INDEX
from reg.config.tuning import Method
from reg.errors import InputError, first_problem, unknown

S = TypeVar("S", bound=Section)
_MAPPING_KEYS = ("data.columns", "data.roles")
"""These keys hold mappings whose keys the user chooses, so they are not flattened."""
_TUNING_KEYS = ("tune.", "affect.", "ratings.", "reward.", "guards.", "intention", "data.knowledge")
_FIXED_BY_TRAINING = ("task", "prompt.", "retriever.", "g1.", "joint.", "tagger.", "data.tagger")
_INHERITED_FROM_JOINT = (
    "hindsight",
    "frozen_layers",
    "lora_rank",
    "balance",
    "gradient_accumulation",
    "gradient_checkpointing",
)
_SHARED_WITH_LLM = ("max_tokens", "temperature", "top_p", "candidates", "courtesies")
"""Overriding one of these `decoding` keys also sets it in `llm`. A run's stored values suit only its generator."""

# The wheel carries the presets inside the package; a checkout has them beside it.
_PRESETS = next(p / "configs" for p in Path(__file__).parents[1:3] if (p / "configs").is_dir())


class _Loader(yaml.SafeLoader):
    """A YAML loader that refuses repeated keys. PyYAML would silently keep the last, and could drop a whole section."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        names = [key.value for key, _ in node.value]
        for number, (key, _) in enumerate(node.value):
            if key.value in names[:number]:
                raise yaml.YAMLError(f"line {key.start_mark.line + 1} repeats {key.value}; merge the two")
        return super().construct_mapping(node, deep)


def load_config(source: str, overrides: Sequence[str] = ()) -> Config:
    """Read a preset or a YAML file, and apply KEY=VALUE overrides."""
    if source in get_args(Method) and not Path(source).is_file():
        raise InputError(f"{source}: tunes a finished run; use `reg tune RUN {source} --out NEW_RUN`")
    values = _read(source, _PRESETS) | parse_overrides(overrides)
    if tuning_key := next((key for key in values if key.startswith(_TUNING_KEYS)), None):
        raise InputError(f"{tuning_key}: is for `reg tune`; train a run without it first")
    return validated(Config, values)


def load_tuning(run: Config, source: str, overrides: Sequence[str] = ()) -> Config:
    """Return the config for tuning a run: the run's settings that still apply, then `source`, then the overrides."""
    changes = _read(source, _PRESETS / "tunes") | parse_overrides(overrides)
    at_reply_time = _defaults(ReplyConfig)
    if fixed_key := next(
        (key for key in changes if key.startswith(_FIXED_BY_TRAINING) and key not in at_reply_time), None
    ):
        raise InputError(f"{fixed_key}: was settled when the run was trained; tuning has its own keys, under tune")
    carried_prefixes = (*_FIXED_BY_TRAINING, *at_reply_time, "data.redact", "data.min_empathy")
    carried_over = {key: value for key, value in flatten(run.model_dump()).items() if key.startswith(carried_prefixes)}
    stage = {f"tune.{key}": getattr(run.joint, key) for key in _INHERITED_FROM_JOINT}
    config = validated(Config, carried_over | stage | {"data.train": OWN_INDEX} | changes)
    if run.joint.fsdp and not (config.tune.fsdp or config.tune.lora_rank):
        raise InputError(
            "this run's model needed FSDP; add tune.lora_rank=16, or tune.fsdp=true with workers and a low rate"
        )
    if not config.tune.method:
        raise InputError(f"{source}: lacks tune.method; set it to one of {', '.join(get_args(Method))}")
    return config


def load_reply_config(run: Config, overrides: Mapping[str, Any]) -> ReplyConfig:
    """Return a run's reply settings, with the overrides applied."""
    known = _defaults(ReplyConfig)
    for key in overrides:
        section = key.partition(".")[0]
        if key not in known and (section not in ReplyConfig.model_fields or section in TrainingConfig.model_fields):
            raise InputError(
                f"{key}: a finished run takes only decoding keys, such as decoding.temperature=0.7, "
                "and those of rerank, search, crisis, check, llm and serve"
            )
    stored = {key: value for key, value in flatten(run.model_dump()).items() if key in known}
    for name in _SHARED_WITH_LLM:
        stored[f"llm.{name}"] = overrides.get(f"decoding.{name}", stored[f"llm.{name}"])
    return validated(ReplyConfig, stored | dict(overrides))


def _defaults(section: type[Section]) -> dict[str, Any]:
    return flatten(section().model_dump())


def _read(source: str, folder: Path) -> dict[str, Any]:
    """Read a preset in `folder`, or else the YAML file at `source`, as a dict of dotted keys."""
    presets = {path.stem: path for path in sorted(folder.glob("*.yaml"))}
    path = presets.get(source, Path(source))
    if not path.is_file():
        raise InputError(f"{source}: no such config file or preset; the presets are {', '.join(presets)}")
    try:
        values = yaml.load(path.read_bytes(), _Loader)
    except yaml.YAMLError as error:
        raise InputError(f"{source}: not valid YAML: {' '.join(str(error).split())}") from None
    if not isinstance(values, dict):
        raise InputError(f"{source}: expected lines of `key: value`, as in the presets")
    return flatten(values)


def parse_overrides(overrides: Sequence[str]) -> dict[str, Any]:
    """Parse KEY=VALUE texts. Values stay text for pydantic to convert, except `null`, and `[a,b]` for list keys."""
    values: dict[str, Any] = {}
    defaults = _defaults(Config)
    for override in overrides:
        key, _, value = (part.strip() for part in override.partition("="))
        if not value and not (key.startswith("data.columns.") and "=" in override):
            raise InputError(f"{override!r}: expected KEY=VALUE, such as workers=2")
        if isinstance(defaults.get(key), list | dict) and value.startswith("[") and value.endswith("]"):
            values[key] = [item.strip(" '\"") for item in value[1:-1].split(",") if item.strip()]
        else:
            values[key] = None if value == "null" else value
    return values


def flatten(values: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Turn nested sections into a flat dict with dotted keys, such as `decoding.top_p`."""
    flat: dict[str, Any] = {}
    for key, value in values.items():
        is_section = isinstance(value, Mapping) and f"{prefix}{key}" not in _MAPPING_KEYS
        flat |= flatten(value, f"{prefix}{key}.") if is_section else {f"{prefix}{key}": value}
    return flat


def validated(section: type[S], flat: Mapping[str, Any]) -> S:
    """Build `section` from dotted keys. Raise InputError for an unknown key or an invalid value."""
    known = _defaults(section)
    nested: dict[str, Any] = {}
    for key, value in flat.items():
        if mapping_key := next((name for name in _MAPPING_KEYS if key.startswith(f"{name}.")), None):
            earlier = nested.get("data", {}).get(mapping_key.removeprefix("data."))
            value = assignments(earlier, f"{key}=…") | {key.removeprefix(f"{mapping_key}."): value}
            key = mapping_key
        group, _, name = key.rpartition(".")
        if key not in known:
            parent = group or key
            siblings = [other for other in known if other.startswith(f"{parent}.")]
            raise unknown("config key", key, siblings or known)
        target = nested.setdefault(group, {}) if group else nested
        target[name] = value
    try:
        return section.model_validate(nested)
    except ValidationError as error:
        raise InputError(f"config: {first_problem(error)}") from None
