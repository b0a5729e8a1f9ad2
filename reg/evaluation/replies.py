"""`reg generate`: the model's replies to a set of pairs, as JSON Lines. `reply_files.py` reads them."""

import json
from collections.abc import Mapping, Sequence

from reg.bot import BATCH, Replier, Reply
from reg.corpus.pairs import Pair
from reg.generation.jobs import Wishes
from reg.progress import in_slices
from reg.retrieval.index import CITED
from reg.storage import Location


def write_replies(
    replier: Replier, pairs: Sequence[Pair], out: Location, request: Mapping[str, str], seed: int | None
) -> None:
    with out.create() as stream:
        for batch in in_slices(pairs, BATCH, "Generating"):
            contexts, own = (
                [pair["context"] for pair in batch],
                [replier.index.own_conversations(pair) for pair in batch],
            )
            replies = replier.answer(contexts, request, own, [Wishes(seed=seed)] * len(batch))
            stream.write(b"".join(map(line_of, batch, replies)))


def line_of(pair: Pair, reply: Reply) -> bytes:
    row = {name: pair[name] for name in ("conversation_id", "turn", "context")} | {
        "reply": reply.text,
        "reference": pair["reply"],
        "attributes": reply.attributes,
        "exemplars": [{name: exemplar[name] for name in CITED} for exemplar in reply.exemplars],
        "crisis": reply.crisis,
    }
    return f"{json.dumps(row, ensure_ascii=False)}\n".encode()
