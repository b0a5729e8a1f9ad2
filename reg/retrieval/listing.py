"""`reg index list`: what an index holds, without any of its text."""

from collections import Counter, defaultdict
from typing import Any

from tabulate import tabulate

from reg.retrieval.filters import Where, check_columns, matching_rows
from reg.retrieval.index import kept_among, kept_columns
from reg.run.run import Run
from reg.runtime.progress import printable
from reg.safety.pseudonyms import shown_id

_SHOWN_ROWS = 20


def listing(run: Run, where: Where) -> dict[str, Any]:
    """Count the exemplars that meet a filter: in each shard, with each kept value, and in each conversation."""
    check_columns(where, kept := kept_columns(run))
    shards = []
    counts: dict[str, Counter[str]] = defaultdict(Counter)
    for file in run.exemplar_files:
        table = file.read_table(columns=["conversation_id", *kept_among(file.read_schema().names)])
        table = table.take(matching_rows(table, where))
        shards.append(len(table))
        for name in ("conversation_id", *kept):
            values = table[name].to_pylist() if name in table.column_names else [None] * len(table)
            counts[name].update(value or "(none)" for value in values)
    return {
        "version": run.manifest.index_version,
        "exemplars": sum(shards),
        "shards": shards,
        "removed_conversations": len(run.manifest.removed),
        "kept": {name: dict(counts[name].most_common()) for name in kept},
        "conversations": {shown_id(run, name): count for name, count in counts["conversation_id"].items()},
    }


def as_text(found: dict[str, Any]) -> str:
    sections = [
        f"{found['exemplars']:,} exemplars from {len(found['conversations']):,} conversations, in "
        f"{len(found['shards'])} shards. The index is at version {found['version']}, and keeps "
        f"{found['removed_conversations']:,} removed conversations out."
    ]
    for name, counts in (found["kept"] | {"conversation": found["conversations"]}).items():
        rows = [(printable(value), count) for value, count in list(counts.items())[:_SHOWN_ROWS]]
        more = f"\nand {len(counts) - len(rows):,} more; --json has them all" * (len(counts) > len(rows))
        sections += [tabulate(rows, [printable(name), "exemplars"], disable_numparse=True) + more] if rows else []
    return "\n\n".join(sections)
