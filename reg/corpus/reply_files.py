"""Reads files of replies from any system, in the format of `reg generate`: each names its conversation and turn."""

from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, StringConstraints

from reg.corpus.records import read_records
from reg.errors import InputError
from reg.messages import Context, Dialogue, to_dialogue
from reg.runtime.progress import printable

Turn = tuple[str, int]
"""A conversation id and a turn number."""


def _as_id(value: Any) -> Any:
    """Convert a whole float to an int, so that an id stored as 7.0 is read as 7."""
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _normalised_last_message(dialogue: Dialogue) -> str:
    return "".join(filter(str.isalnum, dialogue[-1]["content"].lower()))


class Answer(BaseModel):
    """One row of a reply file: a system's reply at one turn of a conversation."""

    model_config = ConfigDict(coerce_numbers_to_str=True)

    conversation_id: Annotated[str, StringConstraints(strip_whitespace=True, min_length=1), BeforeValidator(_as_id)]
    turn: int
    reply: Annotated[str, BeforeValidator(lambda text: "" if text is None else text)]
    context: Context = []
    reference: Annotated[str, BeforeValidator(lambda text: text if isinstance(text, str) else "")] = ""
    """The corpus's own reply."""
    request: Annotated[dict[str, Any], BeforeValidator(lambda value: value if isinstance(value, dict) else {})] = {}
    """The request given to `reg generate`. A value that is not a dict comes from another system, and is ignored."""

    @property
    def dialogue(self) -> Dialogue:
        return to_dialogue(self.context)

    def check_answers(self, dialogue: Dialogue, files: str) -> None:
        """Raise `InputError` unless this reply's context ends with the same message as `dialogue`.

        Equal ids can refer to different turns. Case, spacing and punctuation are ignored, and a context that is joined
        into one text is accepted.
        """
        if not (dialogue and self.dialogue):
            return
        answered = _normalised_last_message(self.dialogue)
        expected = _normalised_last_message(dialogue)
        if not (answered.endswith(expected) or expected.endswith(answered)):
            raise InputError(
                f"{files}: turn {self.turn} of {printable(self.conversation_id)} seems to answer different messages; "
                "count turns as `reg generate` does (2, 4, …), or leave the context out if it was reworded"
            )


def read_replies(name: str) -> dict[Turn, Answer]:
    """Return a file's replies by conversation id and turn, rejecting duplicates."""
    answers: dict[Turn, Answer] = {}
    for row_label, answer in read_records(name, Answer):
        if answers.setdefault((answer.conversation_id, answer.turn), answer) is not answer:
            raise InputError(f"{row_label}: a second reply to the same conversation_id and turn; keep one")
    return answers
