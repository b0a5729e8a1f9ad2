"""Bundled text, all of it model-written."""

from pathlib import Path

CONVERSATIONS = Path(__file__).with_name("conversations.jsonl")
GROUNDED = Path(__file__).with_name("grounded.jsonl")
TICKETS = Path(__file__).with_name("tickets.csv")
EXEMPLARS = Path(__file__).with_name("exemplars.parquet")
BUNDLED = {"reg:sample": CONVERSATIONS, "reg:exemplars": EXEMPLARS}
TERMS = "REG's bundled sample, model-written"
PROMPTS = (
    "It rained all afternoon, and my daughter and I had the best time jumping in puddles!",
    "It rained all afternoon, and the roof leaked onto everything I own.",
    "I lost my job this morning.",
    "I passed my driving test on the third try!",
    "My old dog died last week and the house is so quiet.",
    "I have an interview tomorrow and I can't stop worrying about it.",
)
