"""`reg tag`: files in, tagged pairs out, with nothing lost and no more than a part in memory."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from shutil import copyfileobj

import pyarrow as pa

from reg.attributes import affect
from reg.attributes.emotions import DIMENSIONS
from reg.attributes.model import Model
from reg.attributes.output import Output
from reg.attributes.summary import Summary, column_of
from reg.attributes.tagging import tag_parts, without_tags
from reg.cluster.crew import Crew
from reg.cluster.session import connect
from reg.corpus import sources, tagged
from reg.corpus.options import Options
from reg.corpus.reader import Corpus
from reg.errors import InputError
from reg.lease import Claim
from reg.parts import Part, stored
from reg.progress import printable, say
from reg.staging import spread_for, stage
from reg.storage import Location

PART_PAIRS = 4096


@dataclass(frozen=True, kw_only=True)
class Job:
    inputs: Sequence[str]
    out: str
    options: Options
    tagger: str
    with_affect: bool = False
    overwrite: bool = False
    skip_bad_rows: bool = False
    by: str | None = None
    report: str | None = None
    """A path, or an empty text for one beside the output."""

    def run(self, address: str | None) -> Summary:
        out, model = Output(self.out), Model.find(self.tagger)
        report = self._report_file(out)
        files, passed_over = self._files(out)
        out.check(self.overwrite)
        with out.held() as claim, connect(address) as cluster:
            out.check(self.overwrite)  # another job may have finished while this one waited its turn
            cluster.require_shared(claim.file, f"--out {self.out}")
            keep = partial(_kept, out.work / "pairs", self.by, self.with_affect)
            read = stage(files, self.options, out.work, keep, spread_for(files, cluster), self.skip_bad_rows)
            for layout, name in list(read.layouts.items())[:5]:
                say(printable(f"{name} has {layout}", 500))
            read.tally.passed_over += passed_over
            say(f"Read {printable(read.tally.line(), 1000)}")

            pairs, sizes = zip(*(one for group in read.results for one in group), strict=True)
            folder = out.work / (model.name + "-affect" * self.with_affect)
            done, scorer = [folder / file.name for file in pairs], affect.Scorer if self.with_affect else None
            if not set(done) <= set(folder.children()):
                home = out.work / "taggers" / model.name
                cluster.persist(partial(tag_parts, model, home, pairs, done, sizes, cluster, scorer=scorer))

            schema = _tagged(read.schema, self.with_affect)
            summary = Summary(read.tally, model.name, schema, self.by)
            finish = partial(_finish, out, done, schema, summary, read.rejects, report is not None, claim)
            summary = cluster.persist(lambda: cluster.call(finish, Crew(1, threads=1)))
            if report:
                report.write_bytes(summary.page().encode())
                summary.written.append(f"the report to {report}")
        return summary

    def _files(self, out: Output) -> tuple[list[sources.Source], Counter[str]]:
        """An earlier output that lies in an input's folder is not read again."""
        found = sources.find(self.inputs, passed_over := Counter[str]())
        ours = [source for source in found if {source.file, source.file.parent} & {out.place, out.rejects}]
        if ours == found or not all(source.found for source in ours) or out.place in map(Location.of, self.inputs):
            raise InputError(f"{self.out}: is an input, or would replace one; choose another --out")
        passed_over["files of the earlier output"] += len(ours)
        return [source for source in found if source not in ours], passed_over

    def _report_file(self, out: Output) -> Location | None:
        if self.report is None:
            return None
        file = Location.of(self.report) if self.report else out.beside(".report.html")
        if not file.name.lower().endswith((".html", ".htm")) or file.is_folder() or file.parent == out.place:
            raise InputError(f"--report {self.report}: give a file that ends in .html, outside the output")
        if file.exists() and not self.overwrite:
            raise InputError(f"{file}: exists; add --overwrite to replace it, or choose another --report")
        return file


def _tagged(schema: pa.Schema, with_affect: bool) -> pa.Schema:
    if with_affect and (taken := [name for name in schema.names if name.lower() in DIMENSIONS]):
        raise InputError(f"--affect: the input has a column {taken[0]} already; rename it, or leave --affect out")
    return pa.schema([*without_tags(schema.empty_table()).schema, *tagged.TAGS, *affect.COLUMNS * with_affect])


def _kept(folder: Location, by: str | None, with_affect: bool, corpus: Corpus) -> list[Part]:
    column_of(by, _tagged(corpus.schema, with_affect).names)  # refuse a wrong --by before the long work
    return [stored(without_tags(batch), folder) for batch in corpus.batches(PART_PAIRS)]


def _finish(
    out: Output,
    parts: list[Location],
    schema: pa.Schema,
    summary: Summary,
    rejects: list[Location],
    with_examples: bool,
    claim: Claim,
) -> Summary:
    for file in parts:
        summary.add(file, with_examples)
    claim.check()
    if rejects:
        with out.rejects.create() as stream:
            for file in rejects:
                with file.open() as rows:
                    copyfileobj(rows, stream)
        summary.written.append(f"{summary.tally.rejected:,} rejected rows, each with its reason, to {out.rejects}")
    out.publish(parts, schema)
    if not rejects:
        out.rejects.delete()
    return summary
