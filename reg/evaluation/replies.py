"""`reg generate`: the model's replies to a set of pairs, as JSON Lines."""

import json
from collections.abc import Mapping, Sequence

from reg.attributes.levels import ATTRIBUTES
from reg.bot import BATCH, Replier
from reg.corpus.pairs import Pair
from reg.progress import in_slices
from reg.storage import Location

_CITED = ("conversation_id", "turn", "score", *ATTRIBUTES)


def write_replies(
    replier: Replier, pairs: Sequence[Pair], out: Location, request: Mapping[str, str], seed: int | None
) -> None:
    with out.create() as stream:
        for batch in in_slices(pairs, BATCH, "Generating"):
            contexts, own = (
                [pair["context"] for pair in batch],
                [replier.index.own_conversations(pair) for pair in batch],
            )
            replies = replier.write(replier.draft(contexts, [request] * len(batch), own), seed)
            for pair, reply in zip(batch, replies, strict=True):
                row = {name: pair[name] for name in ("conversation_id", "turn", "context")} | {
                    "reply": reply.text,
                    "reference": pair["reply"],
                    "attributes": reply.attributes,
                    "exemplars": [{name: exemplar[name] for name in _CITED} for exemplar in reply.exemplars],
                }
                stream.write(f"{json.dumps(row, ensure_ascii=False)}\n".encode())
