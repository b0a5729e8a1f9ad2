"""Write a run's report.html. It quotes no corpus text: only the index stores that, so that it can be deleted."""

import io
from typing import Any

import numpy as np
import pyarrow as pa
from markupsafe import Markup
from matplotlib import rc_context
from matplotlib.figure import Figure

from reg import samples
from reg.attributes.levels import ATTRIBUTES, LEVELS
from reg.config.schema import TrainingConfig
from reg.config.training import OWN_INDEX
from reg.corpus.pairs import Pair
from reg.evaluation import progress
from reg.evaluation.answers import Answers
from reg.evaluation.evaluate import evaluate
from reg.evaluation.tables import tables
from reg.generation.engines.ctranslate2_engine import convert
from reg.generation.tasks import SamplingParams
from reg.messages import Dialogue
from reg.reply.bot import Bot
from reg.reply.pipeline import ReplyPipeline
from reg.retrieval.encoder import Encoder
from reg.run.layout import EXEMPLARS, Layout
from reg.run.run import Run
from reg.runtime.pages import render
from reg.runtime.storage import Location
from reg.training.loop import best_record

_INDEX_BYTES = 2**28
"""If the index is larger than this, the report uses only its first shards."""
_CURVES = {
    ("g1", "loss"): "G1: cross-entropy",
    ("joint", "loss"): "G2: cross-entropy",
    ("joint", "cross_entropy"): "G2: cross-entropy",
    ("joint", "kl"): "Retriever: KL from the teacher",
    ("joint", "teacher_entropy"): "Teacher's entropy (dashed: flat)",
    ("joint", "distinct_exemplars"): "Distinct top exemplars in a batch",
    ("joint", "topic_drift"): "Encoder's drift from untrained",
    ("interlocutor", "loss"): "Interlocutor: cross-entropy",
    ("discriminator", "accuracy"): "Discriminator's accuracy, in pre-training",
    ("tune", "loss"): "Cross-entropy",
    ("tune", "cross_entropy"): "Cross-entropy",
    ("tune", "neutrality"): "Neutrality of the words",
    ("tune", "reward"): "Reward (dashed: valid at the start)",
    ("tune", "kl"): "KL from the starting model",
    ("tune", "accuracy"): "Discriminator's accuracy",
    ("tune", "dist_2"): "Diversity: Dist-2 (dashed: at the start)",
    ("tune", "fit"): "Fit to the true replies (dashed: at the start)",
    ("tune", "commonest"): "Commonest reply, in percent",
    ("tune", "echo"): "Words copied from the user, in percent",
    ("tune", "words"): "Words in a reply",
}


def write_report(folder: Location, valid_file: Location, device: str, start: Location | None = None) -> str | None:
    """Evaluate a finished run on its validation pairs, and write the page.

    If `start` holds the generator that it started from, compare the two, and return the verdict.
    """
    run = Run.open(folder)
    valid = valid_file.read_table().to_pylist()
    history = run.layout.history.read_json()
    shards = run.manifest.shards
    sizes = run.manifest.files
    cumulative_bytes = np.cumsum([sizes[f"{shard}/{EXEMPLARS}"] for shard in shards])
    shard_count = np.searchsorted(cumulative_bytes, _INDEX_BYTES) + 1
    trimmed_manifest = run.manifest.model_copy(update={"shards": shards[:shard_count]})
    pipeline = ReplyPipeline(Run(run.folder, trimmed_manifest), device=device)
    answers = Answers(pipeline, SamplingParams(seed=0))
    results = evaluate(pipeline, valid, answers)
    prompts = samples.PROMPTS if run.has_generator else ()
    dialogues = [[{"role": "user", "content": prompt}] for prompt in prompts]
    replies = Bot(pipeline).replies(dialogues, seed=0) if dialogues else []
    comparison: dict[str, Any] = {"verdict": None, "changes": [], "start_replies": []}
    if start:
        comparison = _compared_with_start(Layout(start), pipeline, answers, valid, dialogues)
    exemplars = pa.concat_tables(shard.exemplars for shard in pipeline.index.shards)
    flat_entropy = np.log(run.manifest.config.joint.candidates)
    page = render(
        "evaluation/report.html.j2",
        manifest=run.manifest,
        stopped=[record for records in history.values() for record in records if "stopped" in record],
        exemplars=len(exemplars),
        shards=len(trimmed_manifest.shards),
        valid_pairs=len(valid),
        curves=[
            _plot_curve(title, history[stage], name, flat_entropy)
            for (stage, name), title in _curves_to_plot(history).items()
        ],
        shares={
            name: {level: exemplars[name].to_pylist().count(level) / len(exemplars) for level in LEVELS}
            for name in ATTRIBUTES
        },
        tables={title: Markup(table) for title, table in tables(results, "html").items()},
        samples=list(zip(prompts, replies, strict=True)),
        stages=[
            (title, records[0]["valid_before"][name], best["valid"][name])
            for (stage, name), title in _curves_to_plot(history).items()
            if name in (records := history[stage])[0].get("valid_before", ()) and (best := best_record(records))
        ],
        **comparison,
    )
    run.layout.report.write_bytes(page.encode())
    return comparison["verdict"] or None


def _compared_with_start(
    start: Layout[Location], trained: ReplyPipeline, answers: Answers, valid: list[Pair], dialogues: list[Dialogue]
) -> dict[str, Any]:
    """Have the starting generator answer the same turns. Return the verdict, the changes and its sample replies."""
    convert(start.generator, start.ctranslate2)
    untrained = ReplyPipeline(trained.run, device=trained.device, models=start)
    (start_answers := Answers(untrained, SamplingParams(seed=0))).add(valid)
    changes = progress.changes(start_answers, answers, valid, Encoder.load(trained.run.layout.topic_encoder))
    return {
        "verdict": progress.verdict(changes, _loss_is_telling(trained.run.config)),
        "changes": changes,
        "start_replies": Bot(untrained).replies(dialogues, seed=0),
    }


def _loss_is_telling(config: TrainingConfig) -> bool:
    """It is not if training had another aim, or if the starting model may have learnt the validation pairs."""
    is_unseen = bool(config.data.valid) or OWN_INDEX not in config.data.train
    return config.tune.method in (None, "likelihood") and is_unseen


def _curves_to_plot(history: dict[str, list[dict[str, Any]]]) -> dict[tuple[str, str], str]:
    """Return the entries of `_CURVES` that the history has. A loss with several terms is plotted as those terms."""
    logged = {stage: {*records[-1]["train"], *records[-1].get("valid", ())} for stage, records in history.items()}
    return {
        (stage, name): title
        for (stage, name), title in _CURVES.items()
        if name in logged.get(stage, ()) and (name != "loss" or len(logged[stage]) == 1)
    }


def _plot_curve(title: str, history: list[dict[str, Any]], name: str, flat_entropy: float) -> Markup:
    """Plot one metric over a stage's steps as inline SVG. Training values are averaged in at most 20 windows."""
    figure = Figure(figsize=(4, 2.7), layout="constrained")
    axes = figure.subplots()
    if name in history[0]["train"]:
        points = np.array([(record["step"], record["train"][name]) for record in history])
        windows = np.array_split(points, min(len(history), 20))
        axes.plot(*np.array([window.mean(axis=0) for window in windows]).T, color="#3b6ea5", label="train")
    validations = [(0, history[0].get("valid_before", {})), *((one["step"], one.get("valid", {})) for one in history)]
    if valid := [(step, metrics[name]) for step, metrics in validations if name in metrics]:
        axes.plot(*zip(*valid, strict=True), "o-", color="#d9822b", label="valid")
    if (start := history[-1].get("valid", {}).get(f"start_{name}")) is not None:
        axes.axhline(start, color="grey", linestyle="--")
    if name == "teacher_entropy":
        axes.axhline(flat_entropy, color="grey", linestyle="--")
    if name == "distinct_exemplars":
        axes.set_ylim(0, 1.05)
    axes.set_title(title, fontsize=11)
    axes.set_xlabel("step")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    svg = io.StringIO()
    with rc_context({"svg.fonttype": "none"}):
        figure.savefig(svg, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
    return Markup(svg.getvalue()[svg.getvalue().index("<svg") :])
