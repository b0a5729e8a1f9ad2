"""`reg chat`: a conversation in the terminal."""

import sys
from contextlib import suppress

from reg.attributes.emotions import parse_typed_emotion
from reg.attributes.levels import ATTRIBUTES, LEVELS, parse_assignments
from reg.config.emotions import NAMED
from reg.errors import InputError, UpstreamError, unknown
from reg.reply.bot import Reply
from reg.reply.pipeline import Answer, ReplyPipeline
from reg.reply.turn import ReplyRequest, Turn
from reg.runtime.progress import printable, say

HELP = f"""\
/exemplars       show the levels and exemplars behind the last reply
/set NAME=LEVEL  ask for a level: {", ".join(ATTRIBUTES)}; {", ".join(LEVELS)}
/emotion NAME    ask for {", ".join(NAMED)}; or for values, as in valence=0.8
/unset           leave all of that to the planner again
/new             start a new conversation
/help, /quit"""


def explain(reply: Reply) -> str:
    """Describe the levels, emotion and exemplars behind a reply."""
    if reply.crisis:
        return f"  the crisis screen answered ({reply.risk})"
    if not reply.attributes:
        return "  a fixed reply"
    lines = ["  levels: " + ", ".join(f"{name}={level}" for name, level in reply.attributes.items())]
    if reply.withheld:
        lines.insert(0, "  the written reply looked harmful, and was withheld")
    if reply.emotion:
        lines.append("  emotion: " + ", ".join(f"{name}={value:.2f}" for name, value in reply.emotion.items()))
    if reply.exemplars and not reply.exemplars_read:
        lines.append("  the reply was written without its nearest exemplar")
    for exemplar in reply.exemplars:
        levels = "/".join(exemplar[name] for name in ATTRIBUTES)
        name = printable(exemplar["conversation_id"])
        lines += [
            f"  exemplar {name} turn {exemplar['turn']} (score {exemplar['score']:.2f}, {levels})",
            f"    > {printable(exemplar['context'][-1]['content'])}",
            f"    < {printable(exemplar['reply'])}",
        ]
    return "\n".join(lines)


class Chat:
    """A loop that reads messages and slash commands from stdin, and prints the answers."""

    def __init__(self, pipeline: ReplyPipeline, emotion: dict[str, float]) -> None:
        self._pipeline = pipeline
        self._emotion = emotion
        self._messages: list[dict[str, str]] = []
        self._request: dict[str, str] = {}
        self._last_reply: Reply | None = None

    def run(self) -> None:
        interactive = sys.stdin.isatty()
        if interactive:
            with suppress(ImportError):
                import readline  # noqa: F401  (gives input() editing and history)
        disclosure = ", which was tuned to steer how you answer" if self._pipeline.run.manifest.intention else ""
        say(f"You are talking to an AI model{disclosure}.\n{HELP}\n")
        with suppress(EOFError):
            while (line := input("you> " if interactive else "").strip()).lower() not in ("/quit", "/exit"):
                try:
                    if line:
                        output = self._run_command(*line.split()) if line.startswith("/") else self._answer(line)
                        print(output, flush=True)
                except (InputError, UpstreamError) as error:
                    say(str(error))

    def _answer(self, line: str) -> str:
        """Print the reply as it is written, and return the end of its line and its sources."""
        messages = [*self._messages, {"role": "user", "content": line.encode(errors="replace").decode()}]
        shown: list[str] = []

        def show(_: int, piece: str) -> None:
            print(("reg> " if not shown else " " * piece[0].isspace()) + printable(piece, 10_000), end="", flush=True)
            shown.append(piece)

        self._pipeline.submit([turn := Turn(ReplyRequest(messages, self._request | self._emotion), show)])
        try:
            self._last_reply = Reply.of(Answer(turn.draft.result(), [turn.outputs[0].future.result()]))
        finally:
            turn.cancel()
        self._messages = [*messages, {"role": "assistant", "content": self._last_reply.text}]
        lines = [""]
        lines += [f"  searched for: {printable(self._last_reply.query)}"] if self._last_reply.query else []
        lines += [
            f"  source: {printable(source['title'])} {printable(source['url'] or '')}"
            for source in self._last_reply.sources
        ]
        return "\n".join(lines)

    def _run_command(self, command: str, *words: str) -> str:
        """Carry out a slash command, and return the text to print."""
        match command.lower():
            case "/exemplars":
                return explain(self._last_reply) if self._last_reply else "Say something first."
            case "/set":
                self._request |= parse_assignments(words)
            case "/emotion":
                emotion = parse_typed_emotion(" ".join(words))
                self._pipeline.check(ReplyRequest([], emotion))
                self._emotion = emotion
            case "/unset":
                self._request = {}
                self._emotion = {}
            case "/new":
                self._messages = []
                self._last_reply = None
                return "A new conversation."
            case "/help":
                return HELP
            case _:
                raise unknown(
                    "command", command, ("/exemplars", "/set", "/emotion", "/unset", "/new", "/help", "/quit")
                )
        requested = ", ".join(f"{name}={level}" for name, level in (self._request | self._emotion).items())
        return f"Asking for {requested}." if requested else "The planner chooses every level."
