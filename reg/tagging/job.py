"""`reg tag` and `reg score`: read files and write tagged pairs, holding only one part in memory at a time."""

import hashlib
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from functools import partial
from shutil import copyfileobj
from typing import Any

import pyarrow as pa

from reg.attributes import affect, scores
from reg.attributes.scorer import LoadedScorer
from reg.attributes.tagger import LoadedTagger, without_tags
from reg.attributes.tagger_model import TaggerModel
from reg.config.emotions import DIMENSIONS
from reg.config.reading import Options, folded
from reg.corpus import tagged
from reg.corpus.inputs import Source, find_files, total_bytes
from reg.corpus.reader import Corpus
from reg.corpus.staging import reader_for, stage
from reg.errors import InputError
from reg.runtime.executor import Executor
from reg.runtime.lease import Lease
from reg.runtime.local import LocalExecutor
from reg.runtime.parts import Part, store_part
from reg.runtime.placement import Placement
from reg.runtime.progress import printable, say
from reg.runtime.storage import Location
from reg.runtime.workers import WorkerPool
from reg.tagging import examples
from reg.tagging.earlier import EarlierResults, stamp_file, write_stamp
from reg.tagging.groups import breakdowns, dimensions_named
from reg.tagging.measures import Scores, Tags
from reg.tagging.output import Output
from reg.tagging.parts import RISK, AddColumns, affect_columns, risk_column, score_columns, tag_parts
from reg.tagging.periods import is_time_name
from reg.tagging.report import is_report, page
from reg.tagging.scoring import Scoring
from reg.tagging.summary import Summary
from reg.tagging.unanswered import UnansweredRisks

PART_PAIRS = 4096
LLM_PART_PAIRS = 256
"""An LLM is slow and costs money, so an interrupted job must lose less."""


@dataclass(frozen=True, kw_only=True)
class TaggingJob:
    """One run of `reg tag` or, with `scoring`, of `reg score`."""

    inputs: Sequence[str]
    out: str
    options: Options
    tagger: str
    with_affect: bool = False
    with_risk: bool = True
    overwrite: bool = False
    skip_bad_rows: bool = False
    by: Sequence[str] = ()
    every: str | None = None
    scoring: Scoring | None = None
    report: str | None = None
    """The report's path. An empty string puts it beside the output, and None means no report."""

    def run(self, placement: Placement) -> Summary:
        """Read, tag and publish the pairs, and return their summary. An interrupted job resumes from its parts."""
        out = Output(self.out)
        model = TaggerModel.find(self.tagger)
        files, passed_over = self._input_files(out)
        if out.work.exists():
            out.clear_leftovers(self.overwrite)
        out.check(self.overwrite)
        report = self._report_file(out)
        with out.locked() as lease, placement.open(total_bytes(files)) as executor:
            out.check(self.overwrite)  # another job may have finished while this one waited its turn
            executor.require_shared(lease.file, f"--out {self.out}")
            store_parts = partial(self._store_parts, out.work / "pairs")
            staged = stage(files, self.options, out.work, store_parts, reader_for(files, executor), self.skip_bad_rows)
            for layout, name in list(staged.layouts.items())[:5]:
                say(printable(f"{name} has {layout}", 500))
            staged.tally.passed_over += passed_over
            say(f"Read {printable(staged.tally.line(), 1000)}")

            parts = [part for group, _ in staged.results for part in group]
            untagged_parts = [part.file for part in parts]
            schema = self._output_schema(staged.schema)
            input_columns = self._untagged(staged.schema.empty_table()).column_names
            summary = Summary(
                staged.tally,
                [source.file.name for source in files],
                self.scoring.scorer_name if self.scoring else model.name,
                Scores() if self.scoring else Tags(),
                breakdowns(
                    dimensions_named(self.by if parts else (), schema.names), self.every, untagged_parts, input_columns
                ),
                Counter() if self.with_risk else None,
                [record for _, records in staged.results for record in records],
            )

            added = pa.schema([field for field in schema if field.name not in input_columns])
            tagged_parts = self._tagged(out, model, parts, added, executor)
            finish = partial(_finish, out, tagged_parts, schema, summary, staged.rejects, self.scoring, lease)
            stamp_file(out.place).delete()
            summary = executor.retry(lambda: executor.call(finish, WorkerPool(1, threads=1)))
            with suppress(OSError):  # the output may be a mount point in a folder that is read-only
                write_stamp(out.place, added)
            if report and parts:
                report.delete_partial_writes()
                report.write_bytes(page(summary, tagged_parts, self._marker(model)).encode())
                summary.written.append(f"the report to {report}")
        return summary

    def _tagged(
        self, out: Output, model: TaggerModel, parts: list[Part], added: pa.Schema, executor: Executor
    ) -> list[Location]:
        """Return each part's file with the `added` columns. Only pairs that the earlier output lacks meet a model."""
        more_columns = self._more_columns()
        folder = out.work / "-".join([model.name, *more_columns])

        def tag(untagged: Sequence[Part]) -> None:
            if not {folder / part.file.name for part in untagged} <= set(folder.children()):
                files, sizes = zip(*untagged, strict=True)
                # An LLM is asked from this process, which has its key and keeps to its limit on concurrency.
                workers = LocalExecutor() if self._asks_llm else executor
                arguments = (
                    out.work / "taggers" / model.name,
                    files,
                    [folder / file.name for file in files],
                    sizes,
                    workers,
                )
                label = "Scoring" if self.scoring else "Tagging"
                workers.retry(
                    partial(tag_parts, model, *arguments, more_columns=list(more_columns.values()), label=label)
                )

        judges = {"tagger": model.name} | ({"scorer": self.scoring.scorer_name} if self.scoring else {})
        with closing(EarlierResults(out.place, added, judges)) as earlier:
            if not earlier.count:
                tag(parts)
                return [folder / file.name for file, _ in parts]
            new_parts = {}
            for file, _ in parts:
                pairs = file.read_table()
                if new := pairs.filter([row is None for row in earlier.look_up(pairs)]):
                    new_parts[file] = store_part(new, out.work / "pairs")
            new_count = sum(part.pairs for part in new_parts.values())
            kept_count = sum(part.pairs for part in parts) - new_count
            say(f"{kept_count:,} pairs keep their earlier results, and {new_count:,} are new")
            tag(list(new_parts.values()))
            for file, _ in parts:
                new = (folder / new_parts[file].file.name).read_table() if file in new_parts else None
                (folder / "whole" / file.name).write_table(earlier.completed(file.read_table(), new))
        return [folder / "whole" / file.name for file, _ in parts]

    @property
    def _asks_llm(self) -> bool:
        return bool(self.scoring and self.scoring.llm)

    def _more_columns(self) -> dict[str, Callable[[], AddColumns]]:
        """Return a loader for each model besides the tagger, under a name that tells its finished parts from others."""
        loaders: dict[str, Callable[[], AddColumns]] = {"affect": affect_columns} if self.with_affect else {}
        if self.with_risk:
            loaders["risk"] = risk_column
        if self.scoring:
            name = hashlib.sha256(self.scoring.scorer_name.encode()).hexdigest()[:8]
            loaders[name] = partial(score_columns, self.scoring.llm)
        return loaders

    def _marker(self, model: TaggerModel) -> examples.Marker:
        if not self.scoring:
            return examples.tag_marker(LoadedTagger(model))
        return examples.unmarked if self._asks_llm else examples.score_marker(LoadedScorer())

    def _store_parts(self, folder: Location, corpus: Corpus) -> tuple[list[Part], list[dict[str, Any]]]:
        """Store the untagged pairs. Return their parts, and the conversations that end unanswered and at risk."""
        dimensions = dimensions_named(
            self.by if corpus.outline.has_rows else (), self._output_schema(corpus.schema).names
        )
        corpus.author_columns = {one.column for one in dimensions if not (one.key or is_time_name(one.column))}
        corpus.may_be_empty = True
        unanswered = UnansweredRisks()
        corpus.on_unanswered = unanswered.add if self.with_risk else None
        batches = corpus.batches(LLM_PART_PAIRS if self._asks_llm else PART_PAIRS)
        return [store_part(self._untagged(batch), folder) for batch in batches], unanswered.found()

    def _untagged(self, pairs: pa.Table) -> pa.Table:
        """Drop earlier tags and scores. An input column with the name of one that the job adds gets a prefix."""
        pairs = without_tags(pairs)
        if self.scoring and set(scores.COLUMNS.names) <= set(pairs.column_names):
            pairs = pairs.drop_columns(scores.COLUMNS.names)
        added = {folded(field.name) for field in self._risk_and_scores}
        names = pairs.column_names
        for position, name in enumerate(names):
            if folded(name) in added:
                while folded(name) in map(folded, names):
                    name = f"input_{name}"
                names[position] = name
        return pairs.rename_columns(names)

    @property
    def _risk_and_scores(self) -> list[pa.Field]:
        return [*[RISK] * self.with_risk, *(scores.COLUMNS if self.scoring else ())]

    def _output_schema(self, schema: pa.Schema) -> pa.Schema:
        if self.with_affect and (taken := [name for name in schema.names if name.lower() in DIMENSIONS]):
            raise InputError(f"--affect: the input has a column {taken[0]} already; rename it, or leave --affect out")
        added = [*tagged.TAGS, *affect.COLUMNS * self.with_affect, *self._risk_and_scores]
        return pa.schema([*self._untagged(schema.empty_table()).schema, *added])

    def _input_files(self, out: Output) -> tuple[list[Source], Counter[str]]:
        """Return the input files, and counts of the skipped ones. An earlier output in an input folder is skipped."""
        passed_over = Counter[str]()
        found = find_files(self.inputs, passed_over)
        side_inputs = set(self.scoring.side_inputs if self.scoring else ())
        if out.place in side_inputs:
            raise InputError(f"{self.out}: is the baseline or the ratings, and would replace it; choose another --out")
        beside = [source for source in found if source.found and {source.file, source.file.parent} & side_inputs]
        if beside != found:
            passed_over["files of the baseline or the ratings"] += len(beside)
            found = [source for source in found if source not in beside]
        earlier_output = [
            source for source in found if {source.file, source.file.parent} & {out.place, out.rejects, out.unanswered}
        ]
        named_explicitly = not all(source.found for source in earlier_output)  # as opposed to by a folder or a glob
        if earlier_output == found or named_explicitly or out.place in map(Location.of, self.inputs):
            raise InputError(f"{self.out}: is an input, or would replace one; choose another --out")
        passed_over["files of the earlier output"] += len(earlier_output)
        return [source for source in found if source not in earlier_output], passed_over

    def _report_file(self, out: Output) -> Location | None:
        """Return where the report goes, if one was asked for, after checking that it may be written there."""
        if self.report is None:
            return None
        file = Location.of(self.report) if self.report else out.report
        if not file.name.lower().endswith((".html", ".htm")) or file.is_folder() or file.parent == out.place:
            raise InputError(f"--report {self.report}: give a file that ends in .html, outside the output")
        if file.exists() and not is_report(file):
            raise InputError(f"{file}: exists, and REG did not write it; choose another --report")
        if file.exists() and not self.overwrite:
            raise InputError(f"{file}: exists; add --overwrite to replace it, or choose another --report")
        return file


def _finish(
    out: Output,
    parts: list[Location],
    schema: pa.Schema,
    summary: Summary,
    rejects: list[Location],
    scoring: Scoring | None,
    lease: Lease,
) -> Summary:
    """Summarise the tagged parts, write the rejected rows and publish the output."""
    summary = replace(summary, risks=None if summary.risks is None else Counter(), written=[])  # a retry starts afresh
    for number, file in enumerate(parts):
        summary.add(number, file)
    if scoring:
        summary.checks = scoring.checks(summary, parts) if parts else {"failures": []}
    lease.check()
    if rejects:
        with out.rejects.create() as stream:
            for file in rejects:
                with file.open() as rows:
                    copyfileobj(rows, stream)
        summary.written.append(f"{summary.tally.rejected:,} rejected rows, each with its reason, to {out.rejects}")
    if summary.unanswered:
        out.unanswered.write_bytes(b"".join(map(tagged.json_line, summary.unanswered)))
        summary.written.append(f"the ids of the unanswered conversations at risk to {out.unanswered}")
    out.publish(parts, schema)
    if not rejects:
        out.rejects.delete()
    if not summary.unanswered:
        out.unanswered.delete()
    if out.report.exists() and is_report(out.report):  # it describes the output that has just been replaced
        out.report.delete()
    return summary
