"""`reg generate`: write the model's replies to a set of pairs as JSON Lines. `reply_files.py` reads them."""

import json
from collections.abc import Sequence

from reg.corpus.pairs import Pair
from reg.generation.draft import Steering
from reg.generation.tasks import SamplingParams
from reg.reply.bot import Reply
from reg.reply.pipeline import BATCH, ReplyPipeline
from reg.reply.turn import ReplyRequest
from reg.retrieval.index import CITED
from reg.runtime.progress import in_slices
from reg.runtime.storage import Location


def write_replies(
    pipeline: ReplyPipeline, pairs: Sequence[Pair], out: Location, request: Steering, params: SamplingParams
) -> None:
    out.delete_partial_writes()
    with out.create() as stream:
        for batch in in_slices(pairs, BATCH, "Generating"):
            requests = [
                ReplyRequest(pair["context"], request, (params,), exclude=pipeline.index.conversations_to_exclude(pair))
                for pair in batch
            ]
            for pair, answer in zip(batch, pipeline.answer(requests), strict=True):
                stream.write(reply_json_line(pair, Reply.of(answer), request))


def reply_json_line(pair: Pair, reply: Reply, request: Steering | None = None) -> bytes:
    """Return the JSON line that records a reply to a pair."""
    row = {name: pair[name] for name in ("conversation_id", "turn", "context")} | {
        "reply": reply.text,
        "reference": pair["reply"],
        "attributes": reply.attributes,
        "exemplars": [{name: exemplar[name] for name in CITED} for exemplar in reply.exemplars],
        "crisis": reply.crisis,
        "risk": reply.risk,
    }
    row |= {"withheld": True} if reply.withheld else {}
    row |= {"exemplars_read": False} if reply.exemplars and not reply.exemplars_read else {}
    row |= {"request": request} if request else {}
    row |= {"emotion": reply.emotion} if reply.emotion else {}
    row |= {"query": reply.query, "sources": reply.sources} if reply.query else {}
    return f"{json.dumps(row, ensure_ascii=False)}\n".encode()
