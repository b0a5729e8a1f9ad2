"""OpenAI-style JSON Lines: a conversation on each line."""

import hashlib
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Annotated

from pydantic import AliasChoices, BaseModel, ConfigDict, Field, ValidationError

from reg.corpus.pairs import Folded, Messages, Pair, pairs_of
from reg.errors import InputError, first_problem


class Chat(BaseModel):
    model_config = ConfigDict(coerce_numbers_to_str=True)

    messages: Messages
    conversation_id: str | None = Field(default=None, validation_alias=AliasChoices("conversation_id", "id"))
    emotion: Annotated[str | None, Folded] = None


def read(lines: Iterable[tuple[int, str]], file: str, left_out: Counter[str]) -> Iterator[Pair]:
    first_seen: dict[str, int] = {}
    copies: Counter[str] = Counter()
    for number, line in lines:
        where = f"{file}, line {number}"
        try:
            chat = Chat.model_validate_json(line)
        except ValidationError as error:
            problem = first_problem(error).replace("line 1 column", "column")
            raise InputError(
                f'{where}: {problem}; each line must be {{"messages": [{{"role": ..., "content": ...}}, ...]}}'
            ) from None
        name = chat.conversation_id
        if not name:
            digest = hashlib.sha256(chat.model_dump_json(include={"messages"}).encode()).hexdigest()[:16]
            copies[digest] += 1
            name = digest if copies[digest] == 1 else f"{digest}-{copies[digest]}"
        if first_seen.setdefault(name, number) != number:
            raise InputError(f"{where}: id {name!r} is on line {first_seen[name]} too; give each conversation its own")
        yield from pairs_of(name, chat.messages, chat.emotion, where, left_out)
