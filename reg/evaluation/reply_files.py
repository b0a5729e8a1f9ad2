"""Any system's replies, as `reg generate` writes them: each names its conversation and turn."""

from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, StringConstraints
from pydantic_core import from_json

from reg.corpus.pairs import Dialogue, Message, spoken
from reg.corpus.records import read_records
from reg.errors import InputError

Turn = tuple[str, int]


def _as_messages(context: Any) -> Any:
    """A table holds the messages as JSON, or just the user's text."""
    if not isinstance(context, str):
        return context or []
    return from_json(context) if context.startswith("[{") else [{"role": "user", "content": context}]


class Answer(BaseModel):
    model_config = ConfigDict(coerce_numbers_to_str=True)

    conversation_id: Annotated[str, StringConstraints(strip_whitespace=True, min_length=1)]
    turn: int
    reply: str
    context: Annotated[list[Message], BeforeValidator(_as_messages)] = []

    @property
    def dialogue(self) -> Dialogue:
        return spoken(self.context)


def read_replies(name: str) -> dict[Turn, Answer]:
    answers: dict[Turn, Answer] = {}
    for place, answer in read_records(name, Answer):
        if answers.setdefault((answer.conversation_id, answer.turn), answer) is not answer:
            raise InputError(f"{place}: a second reply to the same conversation_id and turn; keep one")
    return answers
