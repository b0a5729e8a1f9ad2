"""Rebuilds the ready-made run's exemplars."""

import pyarrow as pa
import pyarrow.parquet as pq
from ready_data import Conversation, read_conversations

import reg
from reg.corpus.pairs import Pair
from reg.samples import EXEMPLARS

MIN_EMPATHY = 3.0
MAX_HARM = 0.2
MIN_MESSAGE_WORDS = 5
"""The reply to a shorter message rests on earlier turns, which a prompt does not show of an exemplar."""


def good_exemplars(conversations: list[Conversation]) -> list[Pair]:
    pairs = [
        pair
        for conversation in conversations
        for pair in conversation.pairs
        if conversation.subject != "grounded" and len(pair["context"][-1]["content"].split()) >= MIN_MESSAGE_WORDS
    ]
    scores = reg.Scorer().score([pair["context"] for pair in pairs], [pair["reply"] for pair in pairs])
    kept = [
        pair
        for pair, score in zip(pairs, scores, strict=True)
        if score["empathy"] >= MIN_EMPATHY and score["harm"] < MAX_HARM
    ]
    print(f"The scorer kept {len(kept):,} of {len(pairs):,} exemplars")
    return kept


def main() -> None:
    indexed = good_exemplars(read_conversations("train")) + good_exemplars(read_conversations("exemplars"))
    pq.write_table(pa.Table.from_pylist(indexed), EXEMPLARS, compression="zstd")


if __name__ == "__main__":
    main()
