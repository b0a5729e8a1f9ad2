"""Each tool's export gives the right pairs, and whatever is left out is counted. All content is invented."""

import contextlib
import io
import json
import shlex
from collections import Counter
from datetime import time

import datasets
import openpyxl
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import chat, dialogue, saved
from test_shapes import SHAPES, as_lines, read_skipping

import reg
from reg.cli.main import main
from reg.config.reading import Options
from reg.corpus.cleaning import cleaned
from reg.corpus.pairing import CONTEXT_CHARACTERS
from reg.corpus.reader import open_corpus, read_whole

ASKED, ANSWER = "The lamp & shade came bent.", "How annoying. Shall I swap it?"


def exchanges(source, **options):
    return [(row["context"][-1]["content"], row["reply"]) for row in reg.read(source, **options).to_pylist()]


def comment(author, body, public=True, **more):
    return {"id": len(body), "author_id": author, "body": body, "public": public} | more


def part(kind, author, body, at):
    return {"id": at, "part_type": kind, "author": {"type": author, "id": author}, "body": body, "created_at": at}


def node(parent, role, text, **more):
    content = {"content_type": more.pop("kind", "text"), "parts": [text]}
    return {"parent": parent, "message": {"author": {"role": role}, "content": content, **more}}


def airbyte(rows):
    other = {"stream": "tags", "data": {"name": "vip"}}
    return as_lines([other, *({"stream": "s", "data": row} for row in rows), other])


COMMENTS = [comment(7, ASKED), comment(3, "Fraud?", False), comment(3, ANSWER)]
HTML = "<p>The lamp &amp; shade came <b>bent</b>.</p>"
PARTS = [
    part("note_and_reopen", "admin", "Fraud?", 2),
    part("assignment", "bot", None, 3),
    part("close", "admin", ANSWER, 4),
]
PART_ROWS = [row | {"conversation_id": 5} for row in [*PARTS, part("comment", "lead", HTML, 1)]]
OUTPUT = [
    {"type": "reasoning", "summary": []},
    {"role": "assistant", "content": [{"type": "output_text", "text": ANSWER}]},
]
TELEGRAM = {
    "type": "personal_chat",
    "id": 1,
    "messages": [
        {"type": "service", "date": "2025-01-01T09:00:00", "actor": "Shop", "text": ""},
        {"type": "message", "date": "2025-01-01T09:01:00", "from": "Ida", "text": ASKED},
        {"type": "message", "date": "2025-01-01T09:02:00", "from": "Shop", "text": ["How ", {"text": ANSWER[4:]}]},
    ],
}
EXPORTS = {
    "zendesk-comments": as_lines(row | {"ticket_id": 1} for row in COMMENTS),
    "zendesk-page": json.dumps({"comments": COMMENTS, "users": [{"id": 7}], "next_page": None}),
    "zendesk-page-with-roles": json.dumps(
        {"comments": [comment(4, "Hello"), *COMMENTS], "users": [{"id": 7, "role": "end-user"}], "next_page": None}
    ),
    "zendesk-page-on-each-line": as_lines([{"comments": COMMENTS, "count": 3}, {"comments": [], "count": 0}]),
    "zendesk-airbyte": airbyte(row | {"ticket_id": 1} for row in COMMENTS),
    "zendesk-outbound": as_lines([{"id": 1, "requester": {"id": 7}, "comments": [comment(4, "Hello"), *COMMENTS]}]),
    "zendesk-agent-first": as_lines(row | {"ticket_id": 1} for row in [comment(3, "Hello"), *COMMENTS]),
    "zendesk-csv": pd.DataFrame(row | {"ticket_id": 1} for row in COMMENTS).to_csv(sep=";"),
    "intercom-api": json.dumps(
        {
            "id": "5",
            "source": {"body": HTML, "author": {"type": "contact"}},
            "conversation_parts": {"conversation_parts": PARTS},
        }
    ),
    "intercom-parts": as_lines(PART_ROWS),
    "intercom-airbyte": airbyte(PART_ROWS),
    "intercom-csv": pd.DataFrame(PART_ROWS).to_csv(index=False),
    "chatgpt": json.dumps(
        [
            {
                "current_node": "d",
                "mapping": {
                    "root": {"parent": None, "message": None},
                    "a": node("root", "user", ASKED),
                    "b": node("a", "assistant", "Hmm, a lamp.", kind="thoughts"),
                    "c": node("b", "assistant", "search(lamp)", recipient="web"),
                    "d": node("c", "assistant", f"{ANSWER}\ue200cite\ue202turn0\ue201"),
                    "regenerated": node("a", "assistant", "Tough."),
                },
            }
        ]
    ),
    "responses": as_lines(
        [{"id": "r", "input": ASKED, "output": OUTPUT}, {"id": "s", "input": "Hi", "output": OUTPUT[:1]}]
    ),
    "completions": as_lines(
        [{"request": {"messages": dialogue(ASKED)}, "response": {"choices": [{"message": dialogue("", ANSWER)[1]}]}}]
    ),
    "langfuse": json.dumps(
        {
            "data": [
                {"sessionId": "s", "input": {"messages": dialogue(ASKED)}, "output": json.dumps({"answer": ANSWER})},
                {"sessionId": "s", "input": "Still there?", "output": None},
            ]
        }
    ),
    "slack": json.dumps(
        [
            {"type": "message", "subtype": "channel_join", "user": "U2", "text": "joined", "ts": "1.0"},
            {
                "type": "message",
                "user": "U1",
                "text": "The <http://x.example|lamp> &amp; shade came bent.",
                "ts": "2.0",
            },
            {"type": "message", "user": "U2", "text": ANSWER, "ts": "3.0", "thread_ts": "2.0"},
        ]
    ),
    "whatsapp-android": "13/02/25, 9:00 am - Messages and calls are end-to-end encrypted.\n"
    f"13/02/25, 9:01 am - Ida: {ASKED}\n13/02/25, 9:02 am - Ida: <Media omitted>\n13/02/25, 9:03 am - +1 555: {ANSWER}",
    "whatsapp-iphone": "[13.02.25, 09:00:00] Shop: \u200eMessages are encrypted.\r\n"
    f"[13.02.25, 09:01:00] Ida: {ASKED}\r\n[13.02.25, 09:03:00] Shop: {ANSWER} \u200e<This message was edited>\r\n",
    "telegram": json.dumps(TELEGRAM),
    "telegram-account": json.dumps({"contacts": {"list": []}, "chats": {"list": [TELEGRAM]}}, indent=1),
    "alpaca": as_lines([{"instruction": ASKED, "input": "", "output": ANSWER}]),
    "abcd": json.dumps(
        {"train": [{"convo_id": 1, "original": [["customer", ASKED], ["action", "x"], ["agent", ANSWER]]}]}
    ),
    "roles-in-a-cell": f'id,transcript\n1,"Customer: {ASKED}\nAgent (Bo): {ANSWER}"',
    "names-in-a-cell": f'id,transcript\n1,"(09:00:00) *** Ida joined ***\n(09:00:01) Ida: {ASKED}\n'
    f'(09:00:09) Bo: {ANSWER}"',
    "kto": as_lines({"prompt": ASKED, "completion": text, "label": text == ANSWER} for text in ("Tough.", ANSWER)),
    "thinking": chat(ASKED, f"<think>They sound sad.</think>\n{ANSWER}"),
    "thinking-part": chat(ASKED, [{"type": "reasoning", "text": "Sad."}, {"type": "text", "text": ANSWER}]),
    "quoted-lines": chat(ASKED, f"> {ASKED}\n\n{ANSWER}"),
}


@pytest.mark.parametrize("name", EXPORTS)
def test_each_export_gives_its_one_pair(tmp_path, name):
    table, corpus = read_whole([saved(tmp_path, EXPORTS[name])], Options())
    [pair] = table.to_pylist()
    assert (pair["context"][-1]["content"], pair["reply"]) == (ASKED, ANSWER)
    assert corpus.tally.messages == corpus.tally.in_pairs + corpus.tally.left_out.total()


def test_columns_and_roles_still_apply_to_an_export(tmp_path):
    options = {
        "columns": {"speaker": "data.author.type", "text": "data.body"},
        "roles": {"lead": "user", "admin": "agent"},
    }
    assert exchanges(saved(tmp_path, EXPORTS["intercom-airbyte"]), **options) == [(ASKED, ANSWER)]
    opened_by_shop = "1/2/25, 9:00 - Shop: Hello\n1/2/25, 9:01 - Ida: It broke\nbadly\n1/2/25, 9:02 - Shop: Oh no"
    assert exchanges(saved(tmp_path, opened_by_shop), roles={"Shop": "assistant"}) == [("It broke\nbadly", "Oh no")]


def test_convokit_replies_answer_their_parents(tmp_path):
    tree = [("a", "ida", None), ("b", "bo", "a"), ("c", "ida", "b"), ("d", "cy", "a"), ("e", "cy", "c")]
    rows = [{"id": n, "conversation_id": "a", "text": n, "speaker": who, "reply-to": to} for n, who, to in tree]
    saved(tmp_path, as_lines(rows[::-1]), "utterances.jsonl")
    saved(tmp_path, '{"ida": {}}', "speakers.json")
    found = {row["reply"]: (row["context"], row["author"]) for row in reg.read(tmp_path).to_pylist()}
    assert found == {"b": (dialogue("a"), "bo"), "d": (dialogue("a"), "cy"), "e": (dialogue("a", "b", "c"), "cy")}


def test_a_slack_thread_runs_over_days(tmp_path):
    question, answer = json.loads(EXPORTS["slack"])[1:]
    saved(tmp_path, '[{"id": "C1"}]', "channels.json")
    saved(tmp_path, json.dumps([question]), "help/2025-01-01.json")
    saved(tmp_path, json.dumps([answer]), "help/2025-01-05.json")
    assert exchanges(tmp_path) == [(ASKED, ANSWER)]


def test_a_years_long_chat_is_split_where_its_opener_writes(tmp_path):
    days = [f"{1 + n % 28}/{1 + n // 28 % 12}/{20 + n // 336}" for n in range(1500)]
    table = reg.read(saved(tmp_path, "".join(f"{day}, 9:00 - Ida: a\n{day}, 9:01 - Bo: b\n" for day in days)))
    assert Counter(table["reply"].to_pylist()) == {"b": 1500}


def test_a_rejected_reply_is_context_only(tmp_path):
    messages = dialogue("a", "bad", "c", "good")
    messages[1]["weight"] = 0
    table, corpus = read_whole([saved(tmp_path, json.dumps({"messages": messages}))], Options())
    assert [(row["context"], row["reply"]) for row in table.to_pylist()] == [(dialogue("a", "bad", "c"), "good")]
    assert corpus.tally.in_pairs == 4


@pytest.mark.parametrize(
    "text",
    [
        "No.\n\nOn Mon, 3 Feb 2025 at 10:00, Ida <\nida@example.com> wrote:\n> I am so sad.",
        "No.\r\n\r\n-----Original Message-----\r\nFrom: Ida\r\nI am so sad.",
        "No.\n________\nFrom: Ida\nSent: Monday\nTo: Shop\n\nI am so sad.",
        "No.\n\nAm 03.02.2025 um 10:00 schrieb Ida:\n> Traurig.",
        "On Monday, Ida wrote:\n> Can I?\nNo.\n> Please",
        "No.\n\nKind regards,\nBo Lind\nCustomer Happiness\n+1 555 0100",
        "No.\n-- \nWe are sorry to hear about anything",
        "No.\n\nSent from my iPhone",
        '<div>No.</div><div class="gmail_quote">Ida wrote:<blockquote>Sad.</blockquote></div><style>p {}</style>',
    ],
)
def test_only_the_authors_words_stay(text):
    counts = Counter()
    assert cleaned(text, True, counts) == "No."
    assert counts.total() == 1


@pytest.mark.parametrize(
    "text",
    [
        "I <3 you, and 2 < 3 > 1",
        "Use <div>x</div> here",
        "Thanks,\nI will try that now",
        "Best,\nBo\nCould you check?",
        "a\n-\nb",
    ],
)
def test_plain_text_is_left_alone(text):
    assert cleaned(text, True, Counter()) == text


@pytest.mark.parametrize(
    "times",
    [
        ["2024-11-03 01:55", "2024-11-03 01:58", "2024-11-03 01:02", "2024-11-03 01:05"],
        ["2025-10-26 01:30", "2025-10-26 02:58", "2025-10-26 02:02", "2025-10-26 03:05"],
    ],
)
def test_a_clock_change_keeps_the_order(tmp_path, times):
    rows = [f"1,{('user', 'agent')[n % 2]},{n},{at}" for n, at in enumerate(times)]
    assert exchanges(saved(tmp_path, "\n".join(["id,role,text,created_at", *rows]))) == [("0", "1"), ("2", "3")]


def test_a_turn_number_beats_the_clock_but_an_opaque_id_does_not(tmp_path):
    header = "chat,utterance_id,role,text,timestamp\n"
    assert exchanges(saved(tmp_path, header + "1,0,user,a,9\n1,1,agent,b,8")) == [("a", "b")]
    assert exchanges(saved(tmp_path, header + "1,x,agent,b,9\n1,y,user,a,8")) == [("a", "b")]


def test_a_later_header_holds_for_the_rows_below_it(tmp_path):
    text = "context,reply\na,b\nReply,Context,team\nd,c,north"
    assert exchanges(saved(tmp_path, text)) == [("a", "b"), ("c", "d")]


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16", "utf-8-sig"])
def test_excels_encodings(tmp_path, encoding):
    said = ("My café order didn’t come, £5", "I’m sorry.")
    assert exchanges(saved(tmp_path, "context;reply\r\n{};{}".format(*said).encode(encoding))) == [said]


def test_half_an_emoji_is_replaced(tmp_path):
    assert exchanges(saved(tmp_path, chat("a \ud83d", "🎉 \\ud83d"))) == [("a \ufffd", "🎉 \\ud83d")]


def workbook(rows, merged=()):
    book, stream = openpyxl.Workbook(), io.BytesIO()
    for row in rows:
        book.active.append(row)
    for cells in merged:
        book.active.merge_cells(cells)
    book.save(stream)
    return stream.getvalue()


def test_merged_cells_and_what_a_sheet_spoils(tmp_path):
    rows = [["ticket", "role", "text"], [1, "user", "a"], [None, "agent", "b"], [2, "user", "c"], [None, "agent", "d"]]
    assert exchanges(saved(tmp_path, workbook(rows, ["A2:A3", "A4:A5"]))) == [("a", "b"), ("c", "d")]
    for content, problem in (
        (workbook(rows, ["A2:A3"]), "row 5: ticket is empty"),
        (workbook([rows[0], [1234567890123450000, "user", "a"]]), "rounded"),
        (workbook([[*rows[0], "time"], [1, "user", "a", time(23, 59)], [1, "agent", "b", time(0, 1)]]), "midnight"),
    ):
        with pytest.raises(reg.InputError, match=problem):
            reg.read(saved(tmp_path, content))


@pytest.mark.parametrize("bad", ["1,user,x, y", "1,user", ",user,x", '1,user,"x" y', "1,user,#REF!", "x, y,user,z"])
def test_a_bad_row_takes_its_conversation_with_it(tmp_path, bad):
    text = f"ticket,role,text\n1,user,a\n1,agent,b\n{bad}\n1,agent,c\n2,user,d\n2,agent,e"
    table, rejects, _ = read_skipping(saved(tmp_path, text))
    assert (table["reply"].to_pylist(), len(rejects)) == (["e"], 4)


def test_a_line_cut_short_takes_its_conversation_with_it(tmp_path):
    rows = [{"chat": n // 4, "role": ("user", "agent")[n % 2], "text": str(n)} for n in (0, 1, 4, 2, 5, 3)]
    table, _, _ = read_skipping(saved(tmp_path, as_lines(rows).replace(b'"2"}', b'"2'), "a.jsonl"))
    assert table["reply"].to_pylist() == ["5"]


def test_each_author_keeps_their_words_and_each_message_its_id(tmp_path):
    text = "ticket,message_id,sender,text\n1,m1,Ida,a\n1,m2,Bo,b\n1,m3,Bo,c\n1,m4,Cy,d"
    rows = reg.read(saved(tmp_path, text), roles="Ida=user,Bo=assistant,Cy=assistant").to_pylist()
    assert [(row["reply"], row["message_ids"]) for row in rows] == [("b\nc", ["m2", "m3"]), ("d", ["m4"])]


def nights(folder, first, second):
    for name, rows in (("1.csv", first), ("2.csv", second)):
        saved(folder, "\n".join(["chat,role,text,created_at", *rows]), name)
    return folder


def test_a_chat_that_crosses_midnight_is_one_conversation(tmp_path):
    first = ["7,user,a,2025-03-01 23:50", "7,agent,b,2025-03-01 23:55", "7,user,c,2025-03-01 23:59"]
    rows = reg.read(nights(tmp_path, first, ["7,agent,d,2025-03-02 00:01"])).to_pylist()
    assert [(row["conversation_id"], row["turn"]) for row in rows] == [("7", 2), ("7", 4)]


def test_files_that_reuse_ids_stay_apart_and_a_doubt_is_asked(tmp_path):
    def day(number, chats):
        return [f"{chat},{role},x,2025-03-0{number} 10:00" for chat in chats for role in ("user", "agent")]

    assert len(reg.read(nights(tmp_path, day(1, "123"), day(2, "123")))["conversation_id"].unique()) == 6
    nights(tmp_path, day(1, "123"), day(2, "345"))
    with pytest.raises(reg.InputError, match="both have the id '3'; add --same-id"):
        reg.read(tmp_path)
    assert [len(reg.read(tmp_path, same_id=how)["conversation_id"].unique()) for how in ("join", "apart")] == [5, 6]


def test_a_long_conversation_grows_no_faster_than_its_text(tmp_path):
    table = reg.read(saved(tmp_path, chat(*(f"{n} " + "x" * 1000 for n in range(400)))))
    assert table.nbytes < 1.1 * CONTEXT_CHARACTERS * len(table)
    last = table.to_pylist()[-1]
    assert (last["turn"], last["context"][-1]["content"][:3], len(last["context"])) == (400, "398", 31)


@pytest.mark.parametrize(
    "hold", [list, pd.DataFrame, pl.DataFrame, pa.Table.from_pylist, datasets.Dataset.from_list, iter]
)
def test_what_python_holds(tmp_path, hold):
    for shape in ("openai", "pairs", "messages"):
        assert reg.read(hold(SHAPES[shape])) == reg.read(saved(tmp_path, as_lines(SHAPES[shape])))


def test_a_frames_index_gaps_and_arrays():
    frame = pa.Table.from_pylist(SHAPES["openai"]).to_pandas().set_index("id").assign(at=[pd.NaT, pd.Timestamp(0)])
    rows = reg.read(frame).to_pylist()
    assert [(row["conversation_id"], row["at"] is None) for row in rows] == [("007", True), ("8", False)]
    with pytest.raises(reg.InputError, match="one split"):
        reg.read({"train": frame})


def test_preview_shows_the_reading(tmp_path, capsys):
    assert main(["preview", str(saved(tmp_path, EXPORTS["zendesk-comments"]))]) == 0
    shown = capsys.readouterr().out
    assert all(text in shown for text in ("read as Zendesk", ASKED, ANSWER, "private or internal: 1", "--roles"))


@pytest.mark.parametrize(
    "content",
    [
        "nr,kind,note\n" + "".join(f"{n},in,{ASKED}\n{n},out,{ANSWER}\n" for n in range(3)),
        f"Frage,Antwort\n{ASKED},{ANSWER}",
        f"chat,role,text\n1,guest,{ASKED}\n1,Team Lead,{ANSWER}",
    ],
)
def test_an_error_prints_a_command_that_works(tmp_path, capsys, content):
    assert main(["preview", str(saved(tmp_path, content))]) == 2
    assert main(shlex.split(capsys.readouterr().err.splitlines()[-1])[1:]) == 0
    assert f"user: {ASKED}\n  reply: {ANSWER}" in capsys.readouterr().out


@pytest.mark.parametrize("name", EXPORTS)
@given(data=st.data())
def test_a_damaged_export_is_read_or_refused_but_never_crashes(tmp_path_factory, name, data):
    content = EXPORTS[name] if isinstance(EXPORTS[name], bytes) else EXPORTS[name].encode()
    pieces = content.split(b'"')
    at = data.draw(st.integers(0, len(pieces) - 1))
    pieces[at] = data.draw(
        st.sampled_from([b"", b"x", b": null, ", b": [], ", b": 1}", b"\n", b"\xff", pieces[at] * 2])
    )
    with contextlib.suppress(reg.InputError):
        assert all(reg.read(saved(tmp_path_factory.mktemp("fuzz"), b'"'.join(pieces)))["reply"].to_pylist())


@pytest.mark.parametrize(
    ("column", "shown", "hidden"),
    [
        ("Public", "WAHR", "FALSCH"),
        ("public", "Y", "N"),
        ("public", "Public", "Private"),
        ("visibility", "public", "internal"),
        ("part_type", "comment", "note"),
        ("is_private_note", False, True),
    ],
)
def test_a_note_is_left_out_however_it_is_marked(column, shown, hidden):
    said = [("user", ASKED, shown), ("agent", "A pain.", hidden), ("agent", ANSWER, shown)]
    messages = [{"role": role, "content": text, column: mark} for role, text, mark in said]
    pairs = [{"context": ASKED, "reply": text, column: mark} for _, text, mark in said[1:]]
    for rows in ([message | {"ticket": 1} for message in messages], [{"messages": messages}], pairs):
        assert exchanges(rows) == [(ASKED, ANSWER)]


def test_a_flag_in_an_unknown_language_is_not_taken_for_public():
    with pytest.raises(reg.InputError, match="public holds 'epätosi'"):
        reg.read([{"context": ASKED, "reply": ANSWER, "public": "epätosi"}])


@pytest.mark.parametrize(
    "text",
    [
        "Your trip:\nFrom: London\nDate: 3 May\nI am so sorry that it was cancelled.",
        "I checked.\nOn Monday our courier wrote:\nlost.\nA refund is on its way.",
        "Hi\n--\nMy mum died, so cancel the order",
    ],
)
def test_words_that_look_like_a_quote_or_a_signature_stay(text):
    assert cleaned(text, True, Counter()) == text


@pytest.mark.parametrize(
    "quote",
    [
        " On 3 June, Ann <a@example.org> wrote: > Why?",
        "\n\nVan: Ann\nVerzonden: maandag\n\nWhy?",
        "\nFrom: a@example.org\nTo: us\n\nWhy?",
    ],
)
def test_more_kinds_of_quoted_mail_go(quote):
    assert cleaned(f"Denied.{quote}", True, Counter()) == "Denied."


def test_a_sync_that_appends_gives_each_message_once():
    assert exchanges([comment(1, ASKED, ticket_id=1), comment(2, ANSWER, ticket_id=1)] * 2) == [(ASKED, ANSWER)]


def test_a_thread_that_began_before_the_export_keeps_its_sides():
    said = enumerate([("U2", "Any better?"), ("U1", ASKED), ("U2", ANSWER)], 2)
    common = {"type": "message", "thread_ts": "1", "parent_user_id": "U1"}
    assert exchanges([common | {"ts": str(n), "user": user, "text": text} for n, (user, text) in said]) == [
        (ASKED, ANSWER)
    ]


def test_a_row_with_no_id_takes_every_conversation_around_it(tmp_path):
    rows = [
        "conversation_id,role,text",
        "1,user,a",
        "2,user,b",
        ",user,c",
        "2,agent,d",
        "1,agent,e",
        "3,user,f",
        "3,agent,g",
    ]
    with open_corpus([saved(tmp_path, "\n".join(rows), "in.csv")], Options(), lambda row: None) as corpus:
        assert [reply for batch in corpus.batches(9) for reply in batch["reply"].to_pylist()] == ["g"]
