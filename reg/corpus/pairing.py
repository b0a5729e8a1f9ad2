"""Makes the pairs of one conversation from its items."""

from bisect import bisect_left
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, groupby, pairwise

from reg.corpus.authors import author_starts
from reg.corpus.carried import ANSWERED_IDS, MESSAGE_IDS, ExtraColumns, message_id
from reg.corpus.cleaning import QUOTES, without_quoted_lines
from reg.corpus.items import PERSON, Item, Message
from reg.corpus.kept import kept_value
from reg.corpus.order import Order
from reg.corpus.pairs import Pair
from reg.corpus.rows import BadRow
from reg.corpus.tally import Tally
from reg.messages import Dialogue

MAX_MESSAGES = 2000
CONTEXT_CHARACTERS = 32_000
"""Each pair repeats its context, so it holds only the latest messages that fit in this, and at least one."""

Entry = tuple[Message, Item]
"""A message, and the item that it came in."""
FindUser = Callable[[list[str]], str]
"""Takes a conversation's people in the order in which they first write, and returns the one who is its user."""


@dataclass(frozen=True)
class Pairing:
    carried: ExtraColumns
    author_columns: Collection[str]
    """Columns that tell one author from another, besides those with a usual name."""
    tally: Tally
    keep: Collection[str]

    def __call__(self, items: list[Item], order: Order, find_user: FindUser) -> tuple[list[tuple[Pair, int]], Dialogue]:
        """Return a pair and its length for each reply, and the last branch's dialogue. An opening greeting is no reply.

        Messages in a row are one reply, unless their authors differ. Then each author answers the same context.
        """
        given = [(message, item) for item in items for message in item.messages]
        entries = _without_duplicates(given) if self.carried.has_message_ids else given
        if items[0].shape != "pair" and entries and entries[0][0].position:
            entries = [entries[n] for n in order.arrange([message.position for message, _ in entries])]
        entries = _with_sides(entries, find_user)
        emotion = next((item.emotion for item in items if item.emotion), None)
        pairs: dict[int, tuple[Pair, int]] = {}
        answered = set[int]()
        turns = set[int]()
        dialogue: Dialogue = []
        for branch in _branches(entries):
            runs = [list(run) for _, run in groupby(branch, lambda entry: entry[0].side)]
            dialogue = [{"role": run[0][0].side, "content": _text(run)} for run in runs]
            for reply, pair, length in self._replies(runs, dialogue, answered):
                if reply not in pairs:
                    while pair["turn"] in turns:  # another branch's reply stands at the same depth
                        pair["turn"] += 1
                    turns.add(pair["turn"])
                    pair["emotion"] = pair["emotion"] or emotion
                    pairs[reply] = pair, length
            if max(len(runs), len(pairs) + len(runs) // 2) > MAX_MESSAGES:
                raise BadRow(f"too many messages, as the limit is {MAX_MESSAGES:,}; split it up")

        for name in self.keep:
            value = kept_value(name, items, entries)
            for pair, _ in pairs.values():
                pair[name] = value

        left_out = [reason for item in items for reason in item.left_out]
        left_out += ["messages that the input has twice"] * (len(given) - len(entries))
        self.tally.messages += len(entries) + len(left_out)
        self.tally.in_pairs += len(answered)
        if len(answered) < len(entries):
            left_out += [_why_unused(message) for message, _ in entries if id(message) not in answered]
        for reason in left_out:
            self.tally.left_out[reason] += 1
        return list(pairs.values()), dialogue

    def _replies(
        self, runs: list[list[Entry]], dialogue: Dialogue, answered: set[int]
    ) -> Iterator[tuple[int, Pair, int]]:
        """Yield each reply's identity, pair and length. The identities of the messages used go into `answered`."""
        if len(runs) > MAX_MESSAGES:
            return
        ends = [0, *accumulate(len(message["content"]) for message in dialogue)]
        indexes = [n for n, run in enumerate(runs) if n and run[0][0].side == "assistant"]
        is_pair = bool(runs) and runs[0][0][1].shape == "pair"
        if is_pair:
            if indexes[-1:] != [len(runs) - 1]:
                return
            indexes = indexes[-1:]
        added_turns = used_until = 0
        for n in indexes:
            if not (run := [entry for entry in runs[n] if not entry[0].is_rejected]):
                continue
            answered.update([id(message) for earlier in (*runs[used_until:n], run) for message, _ in earlier])
            used_until = n
            first = 0 if is_pair else min(bisect_left(ends, ends[n] - CONTEXT_CHARACTERS), n - 1)
            context = dialogue[first:n]
            cells = [self.carried.cells(item.fields | message.fields) for message, item in run]
            starts = [0]
            if len(run) > 1:
                starts = author_starts(cells, [message.speaker for message, _ in run], self.author_columns)
            for start, end in pairwise([*starts, len(run)]):
                added_turns += start > 0
                message, item = run[start]
                reply = self._reply(run[start:end], context)
                pair = {
                    "turn": item.turn if is_pair else n + 1 + added_turns,
                    "context": context,
                    "reply": reply,
                    "emotion": item.emotion,
                    **cells[start],
                    **(item.tags or {}),
                }
                if self.carried.has_message_ids and not item.is_verbatim:
                    pair[MESSAGE_IDS] = list(filter(None, map(_id_of, run[start:end])))
                    pair[ANSWERED_IDS] = list(filter(None, map(_id_of, runs[n - 1])))
                yield id(message), pair, ends[n + 1] - ends[first]

    def _reply(self, entries: Sequence[Entry], context: Dialogue) -> str:
        reply = _text(entries)
        if ">" not in reply or entries[0][1].is_verbatim:
            return reply
        own_words = without_quoted_lines(reply, (message["content"] for message in context))
        self.tally.passed_over[QUOTES] += own_words != reply
        return own_words


def _text(entries: Sequence[Entry]) -> str:
    return entries[0][0].text if len(entries) == 1 else "\n".join(message.text for message, _ in entries)


def _id_of(entry: Entry) -> str:
    message, item = entry
    return message_id(message.fields, item.fields) if item.shape == "message" else message_id(message.fields)


def _without_duplicates(entries: list[Entry]) -> list[Entry]:
    """Drop each message whose id and text came before, as when a sync appends. Ids must be the messages' own."""
    if len({message.text for message, _ in entries}) == len(entries):
        return entries
    firsts: dict[str | int, Entry] = {}
    for number, entry in enumerate(entries):
        if firsts.setdefault(_id_of(entry) or number, entry)[0].text != entry[0].text:
            return entries
    return list(firsts.values())


def _why_unused(message: Message) -> str:
    is_bad_reply = message.is_rejected and message.side == "assistant"
    return "messages marked as rejected" if is_bad_reply else "messages that nobody answered"


def _with_sides(entries: list[Entry], find_user: FindUser) -> list[Entry]:
    """Give each named person a side. Unless a role says who the user is, one of them is, and the others answer."""
    if not (named := [message for message, _ in entries if message.side == PERSON]):
        return entries
    openings_first = sorted(named, key=lambda message: bool(message.thread and message.thread[1]))
    people = list(dict.fromkeys(message.speaker for message in openings_first))
    users = {message.speaker for message, _ in entries if message.side == "user"} or {find_user(people)}
    return [
        (message._replace(side="user" if message.speaker in users else "assistant"), item)
        if message.side == PERSON
        else (message, item)
        for message, item in entries
    ]


def _branches(entries: list[Entry]) -> Iterator[list[Entry]]:
    """Yield each path from an opening message to one that nobody answers. Most conversations are a single path."""
    parents = dict([message.thread for message, _ in entries if message.thread])
    if not any(parents.values()):
        yield entries
        return
    by_id = {entry[0].thread[0]: entry for entry in entries if entry[0].thread}
    if len(entries) > MAX_MESSAGES:
        raise BadRow(f"too many messages, as the limit is {MAX_MESSAGES:,}; split it up")
    answered = set(parents.values())
    for name in (name for name in by_id if name not in answered):
        branch: dict[str, Entry] = {}
        while name in by_id and name not in branch:
            branch[name] = by_id[name]
            name = parents[name]
        yield list(reversed(branch.values()))
