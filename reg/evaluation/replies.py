"""`reg generate`: the model's replies to a set of pairs, as JSON Lines. `reply_files.py` reads them."""

import json
from collections.abc import Sequence

from reg.bot import BATCH, Replier, Reply
from reg.corpus.pairs import Pair
from reg.generation.jobs import Request, Wishes
from reg.progress import in_slices
from reg.retrieval.index import CITED
from reg.storage import Location


def write_replies(replier: Replier, pairs: Sequence[Pair], out: Location, request: Request, wishes: Wishes) -> None:
    with out.create() as stream:
        for batch in in_slices(pairs, BATCH, "Generating"):
            contexts, own = (
                [pair["context"] for pair in batch],
                [replier.index.own_conversations(pair) for pair in batch],
            )
            replies = replier.answer(contexts, request, own, [wishes] * len(batch))
            stream.write(b"".join(line_of(*case, request) for case in zip(batch, replies, strict=True)))


def line_of(pair: Pair, reply: Reply, request: Request | None = None) -> bytes:
    row = {name: pair[name] for name in ("conversation_id", "turn", "context")} | {
        "reply": reply.text,
        "reference": pair["reply"],
        "attributes": reply.attributes,
        "exemplars": [{name: exemplar[name] for name in CITED} for exemplar in reply.exemplars],
        "crisis": reply.crisis,
    }
    row |= {"request": request} if request else {}
    row |= {"emotion": reply.emotion} if reply.emotion else {}
    row |= {"query": reply.query, "sources": reply.sources} if reply.query else {}
    return f"{json.dumps(row, ensure_ascii=False)}\n".encode()
