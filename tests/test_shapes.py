"""Every shape of corpus, in every kind of file, gives the same pairs; what is unclear is refused with its remedy."""

import csv
import gzip
import io
import json
from datetime import datetime

import openpyxl
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import chat, dialogue, saved

import reg
from reg.config.reading import Options
from reg.corpus.reader import open_corpus

SAID = [("007", 'It\'s "broken", again;\nsorry.', "Oh no. What broke?"), ("8", "I won!", "Congratulations 🎉")]
EXPECTED = [(dialogue(message), reply) for _, message, reply in SAID]


def turns(speaker, text, user, assistant, message, reply):
    return [{speaker: user, text: message}, {speaker: assistant, text: reply}]


SHAPES = {
    "openai": [{"id": n, "messages": turns("role", "content", "user", "assistant", *s)} for n, *s in SAID],
    "sharegpt": [{"id": n, "conversations": turns("from", "value", "human", "gpt", *s)} for n, *s in SAID],
    "mixed": [{"conv_id": n, "conversations": turns("role", "content", "user", "assistant", *s)} for n, *s in SAID],
    "esconv": [{"situation": "x", "dialog": turns("speaker", "content", "seeker", "supporter", *s)} for _, *s in SAID],
    "esconv-usr": [{"dialog": turns("speaker", "text", "usr", "sys", *s)} for _, *s in SAID],
    "epitome": [
        {"sp_id": "a", "seeker_post": message, "response_post": reply, "level": 1} for _, message, reply in SAID
    ],
    "pairs": [{"ID": n, "Prompt": message, "Response": reply} for n, message, reply in SAID],
    "messages": [{"Ticket ID": n} | row for n, *s in SAID for row in turns("Sender", "Body", "Customer", "AGENT", *s)],
}


def cells(rows):
    return [list(rows[0]), *([json.dumps(v) if isinstance(v, list) else v for v in row.values()] for row in rows)]


def as_csv(rows, separator=",", above=""):
    text = io.StringIO()
    csv.writer(text, delimiter=separator).writerows(cells(rows))
    return (above + text.getvalue()).encode()


def as_xlsx(*sheets):
    book, stream = openpyxl.Workbook(), io.BytesIO()
    book.active.append(["Read me first"])
    for rows in sheets:
        sheet = book.create_sheet()
        for row in [["March"], [], *cells(rows)]:
            sheet.append(row)
    book.save(stream)
    return stream.getvalue()


def as_parquet(rows):
    pq.write_table(pa.Table.from_pylist(rows), stream := io.BytesIO(), row_group_size=1)
    return stream.getvalue()


def as_lines(rows):
    return "".join(f"{json.dumps(row)}\n" for row in rows).encode()


FILES = {
    "a.jsonl": as_lines,
    "lines.json": as_lines,
    "a.jsonl.gz": lambda rows: gzip.compress(as_lines(rows)),
    "a.json": json.dumps,
    "pretty.json": lambda rows: "\ufeff" + json.dumps(rows, indent=2),
    "series.jsonl": lambda rows: "\n".join(json.dumps(row, indent=2) for row in rows),
    "wrapped.json": lambda rows: json.dumps({"version": 1, "data": rows}, indent=2),
    "a.csv": as_csv,
    "titled.csv": lambda rows: as_csv(rows, ";", "\ufeffsep=;\r\nExport, March\r\n;;\r\n"),
    "twice.csv": lambda rows: as_csv(rows[:1]) + as_csv(rows[1:]),
    "a.tsv.gz": lambda rows: gzip.compress(as_csv(rows, "\t")),
    "utf-16.txt": lambda rows: as_csv(rows, "\t").decode().encode("utf-16"),
    "powershell.json": lambda rows: json.dumps(rows, ensure_ascii=False).encode("utf-16"),
    "a.parquet": as_parquet,
    "a.xlsx": as_xlsx,
}


def said(table):
    return [(row["context"], row["reply"]) for row in table.to_pylist()]


@pytest.mark.parametrize("name", FILES)
def test_each_shape_in_each_kind_of_file(tmp_path, name):
    for shape, rows in SHAPES.items():
        table = reg.read(saved(tmp_path, FILES[name](rows), name))
        assert said(table) == EXPECTED, shape
        if not shape.startswith("e"):
            assert table["conversation_id"].to_pylist() == ["007", "8"], shape


def test_folders_globs_and_parts(tmp_path):
    for name in ("a/x.csv", "b/x.csv"):
        saved(tmp_path, as_csv(SHAPES["messages"]), name)
    saved(tmp_path, "notes", "a/README.md")
    saved(tmp_path, "", "b/holiday.csv")
    ids = ["a/x.csv:007", "a/x.csv:8", "b/x.csv:007", "b/x.csv:8"]
    for source in (tmp_path, tmp_path / "*/*.csv", f"{tmp_path.as_uri()}/**/x.csv"):
        assert reg.read(source)["conversation_id"].to_pylist() == ids
    for number, rows in enumerate((SHAPES["messages"][:1], SHAPES["messages"][1:])):
        saved(tmp_path, as_parquet(rows), f"table/part-0000{number}-c000.snappy.parquet")
    assert said(reg.read(tmp_path / "table")) == EXPECTED
    assert said(reg.read(saved(tmp_path, as_xlsx(SHAPES["messages"], SHAPES["pairs"])))) == EXPECTED * 2


HELPDESK = """\
case,kind,note,created_at,team,sentiment
1,agent,Anything else?,{},late,b
2,customer,Hello?,{},other,
1,agent,Try a restart.,{},early,a
1,internal,Looks like a bug,,early,
1,bot,We got your message.,{},none,
1,customer,It froze.,{},none,
"""
MAPPED = {"columns": {"speaker": "kind", "text": "note"}, "roles": {"bot": "skip", "Internal": "skip"}}


@pytest.mark.parametrize(
    "times",
    [
        [10, 4, 9, 2, 1],
        ["2024-03-01T10:00:00Z", "2024-03-01T10:00:00Z", "2024-03-01T10:30:00+01:00", "", "2024-03-01T09:00:00Z"],
        ["3/1/2024 1:05 PM", "3/1/2024 9:00 AM", "3/1/2024 11:00 AM", "", "3/1/2024 9:05 AM"],
        ["01/03/2024", "13/02/2024", "02/02/2024", "", "03/01/2024"],
        ["Nov 3 2024 1:10 EST", "Nov 3 2024 1:00 EDT", "Nov 3 2024 1:05 EST", "", "Nov 3 2024 1:50 EDT"],
        ["9:05", "9:00", "9:05", "", "9:00"],
    ],
)
def test_a_helpdesk_export_newest_first(tmp_path, times):
    assert reg.read(saved(tmp_path, HELPDESK.format(*times)), **MAPPED).to_pylist() == [
        {
            "conversation_id": "1",
            "turn": 2,
            "context": dialogue("It froze."),
            "reply": "Try a restart.\nAnything else?",
            "created_at": str(times[2]),
            "team": "early",
            "input_sentiment": "a",
        }
    ]


def test_nested_comments_are_ordered_and_notes_left_out(tmp_path):
    said_in_order = [("end-user", "It froze.", True), ("agent", "A bug?", False), ("agent", "Restart.", True)]
    comments = [
        {"ticket_id": ticket, "author": {"type": role}, "body": text, "public": public, "created_at": n}
        for ticket in (1, 2)
        for n, (role, text, public) in enumerate(said_in_order)
    ][::-1]
    for document in ({"comments": comments, "next": None}, [{"comments": comments[:3]}, {"comments": comments[3:]}]):
        table = reg.read(saved(tmp_path, json.dumps(document)), columns={"speaker": "author.type"})
        assert said(table) == [(dialogue("It froze."), "Restart.")] * 2


def test_what_data_tools_save(tmp_path):
    frame = pd.DataFrame(SHAPES["openai"])
    for text in (frame.to_json(), frame.to_csv()):
        assert said(reg.read(saved(tmp_path, text))) == EXPECTED
    assert said(reg.read(saved(tmp_path, "context,reply\n\"['a', 'b', 'c']\",d"))) == [(dialogue("a", "b", "c"), "d")]
    saved(tmp_path, as_parquet(SHAPES["pairs"]), "lake/Team=north/data_0.parquet")
    saved(tmp_path, "context,reply,team\na,b,south", "lake/more.csv")
    saved(tmp_path, "{}", "lake/_delta_log/0.json")
    assert reg.read(tmp_path / "lake")["Team"].to_pylist() == ["north", "north", "south"]


def test_other_columns_keep_their_types(tmp_path):
    rows = [{"context": "a", "reply": "b", "n": 1, "x": 1, "mix": 1, "meta": {"k": 1}, "Turn": "007"}]
    rows.append({"context": "a", "reply": "b", "x": 1.5, "mix": "one"})
    assert reg.read(saved(tmp_path, as_lines(rows))).drop_columns(
        ["conversation_id", "context", "reply"]
    ).to_pylist() == [
        {"turn": 2, "n": 1, "x": 1.0, "mix": "1", "meta": '{"k":1}', "input_Turn": "007"},
        {"turn": 2, "n": None, "x": 1.5, "mix": "one", "meta": None, "input_Turn": None},
    ]
    typed = [{"context": "a", "reply": 42, "at": datetime(2024, 3, 1, 9), "labels": ["x"]}]
    [row] = reg.read(saved(tmp_path, as_parquet(typed))).to_pylist()
    assert (row["reply"], row["at"], row["labels"]) == ("42", typed[0]["at"], ["x"])


def test_pairs_that_share_an_id_get_their_own_turns(tmp_path):
    table = reg.read(saved(tmp_path, "session,question,answer\ns,a,b\nt,c,d\ns,e,f\n,g,h\n,g,h"))
    assert table["turn"].to_pylist() == [2, 2, 4, 2, 2]
    assert len(table["conversation_id"].unique()) == 4


def test_quotes_are_plain_characters_in_an_unquoted_tsv(tmp_path):
    table = reg.read(saved(tmp_path, 'context\treply\na\t"Open\nb\tshut"\n"c" d\te\n'))
    assert said(table) == [(dialogue("a"), '"Open'), (dialogue("b"), 'shut"'), (dialogue('"c" d'), "e")]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("chat,speaker,text,body\n1,user,a,b", "add --columns text=text or --columns text=body"),
        ("context,question,answer\na,b,c", "--columns context=context or --columns context=question"),
        (
            "chat,role,text,prompt,response\n1,user,a,b,c",
            "--columns speaker=role,text=text or --columns context=prompt",
        ),
        ("ticket,customer,agent,kind,body\n1,A,B,in,Hi", "unknown format.*'kind'.*--columns"),
        ("number,role,text\n1,user,a", "--columns conversation="),
        ("id,role,text\n1,user,a\n2,agent,b", "no pairs, read as .*conversation=id"),
        ("chat,role,text\n1,user,a\n1,Team Lead,b", "line 3: unknown role 'Team Lead'; add --roles 'Team Lead=user'"),
        ("chat,role,text\n1,user,a\n1,bot,b\n1,agent,c", "--roles bot=skip"),
        ("chat,role,text\n,user,a", "line 2: chat is empty"),
        ("chat,role,text,timestamp\n1,user,a,soon", "line 2: timestamp is no number or time"),
        ("chat,role,text,timestamp\n1,user,a,01/02/2024\n1,agent,b,02/01/2024", "day or month first"),
        ("chat,role,text,timestamp\n1,user,a,3\n1,agent,b,2024-01-01", "cannot be ordered"),
        ('context,reply\na,"b\nc,d\n', "line 2: a quote is not closed"),
        ("chat,role,text,time\n1,user,a,23:59\n1,agent,b,00:01", "may pass midnight"),
        ("context,reply\n['a' 'b' 'c'],d", "no JSON list"),
        ("context,reply\na,b, c", "line 2: 3 fields"),
        ("context,reply\na,", "line 2: reply has no text"),
        ("context,reply\nit’s,b\n".encode() + b"caf\xe9,c", "line 3: not UTF-8"),
        ("context,reply\na,b".encode("utf-16")[:-1], "middle of a character"),
        ("chat,role,text\n1.23457E+17,user,a", "line 2: the id .* was rounded"),
        ("chat,role,text\n1,user,#NAME?", "line 2: #NAME"),
        (json.dumps({"context": dialogue("a", "b"), "reply": "c"}), "must end with a message from the user"),
        (json.dumps(dict.fromkeys(map(str, range(200_000)), "x")), "200,000 columns"),
        ("context,reply" + ",x" * 200_000 + "\na,b", "200,002 columns"),
        ('[{"context": "a", "reply": "b"}, {"context": ', "item 2: Invalid JSON"),
        ('[{"context": "a", "reply": "b"},', "ends inside its array"),
        ("[" * 100_000, "limit of 200"),
        ('{"context": "a", "reply": "b"}\n{"role": "user", "text": "c"}', "line 2: holds a message"),
        ('{"dialog": ["Hi", "Hello"]}', "must be a list such as"),
        (chat("a", "b") + chat("a", "b" * 16_000_000), "line 2: longer than the limit"),
        (gzip.compress(as_lines(SHAPES["openai"]), mtime=0)[:-9], "damaged or incomplete"),
        (as_parquet(SHAPES["pairs"])[:-9], "damaged or incomplete"),
        (as_xlsx(SHAPES["pairs"])[:-99], "damaged or incomplete"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_what_is_unclear_is_refused(tmp_path, content, message):
    with pytest.raises(reg.InputError, match=f"input.*{message}"):
        reg.read(saved(tmp_path, content))


def read_skipping(file):
    rejects = []
    with open_corpus([file], Options.parse(roles="note=skip"), rejects.append) as corpus:
        return pa.concat_tables(corpus.batches(2)), rejects, corpus.tally


def test_a_bad_row_costs_no_other(tmp_path):
    text = b'context,reply\na,"open\nb\xe2\x80\x99s,fine\nc,caf\xe9\nd,"two\nlines"\n'
    text += b'e,f,g\ni,"Hi\nsay "x"\nThanks, Me"\nh,last'
    table, rejects, tally = read_skipping(saved(tmp_path, text))
    assert table["reply"].to_pylist() == ["fine", "two\nlines", "last"]
    assert [(row["row"], row["content"]) for row in rejects[:3]] == [
        (2, 'a,"open'),
        (4, "c,caf\\udce9"),
        (7, ["e", "f", "g"]),
    ]
    assert (tally.rows, tally.rejected, tally.pairs) == (9, 6, 3)


roles = st.sampled_from(["user", "user", "agent", "agent", "system", "note", "martian"])


@given(
    st.lists(st.tuples(st.sampled_from("abc"), roles, st.sampled_from(["x", "y,\n", " "])), max_size=25), st.randoms()
)
def test_shuffled_rows_give_the_same_pairs_and_the_counts_add_up(tmp_path_factory, messages, random):
    messages = [("z", "user", "Hi"), ("z", "agent", "Hello"), *messages]
    rows = [{"chat": chat, "role": role, "text": text, "seq": n} for n, (chat, role, text) in enumerate(messages)]
    folder = tmp_path_factory.mktemp("shuffled")
    table, rejects, tally = read_skipping(saved(folder, as_csv(random.sample(rows, len(rows)))))

    whole, spoilt = {}, {chat_id for chat_id, role, _ in messages if role == "martian"}
    for chat_id, role, text in messages:
        if role != "note" and chat_id not in spoilt:
            whole.setdefault(chat_id, []).append({"role": role, "content": text})
    nested = reg.read(saved(folder, as_lines({"id": name, "messages": own} for name, own in whole.items())))
    order = [("conversation_id", "ascending"), ("turn", "ascending")]
    assert table.drop_columns("seq").sort_by(order).to_pylist() == nested.sort_by(order).to_pylist()
    assert (tally.rows, tally.rejected) == (len(rows), sum(chat_id in spoilt for chat_id, _, _ in messages))
    assert tally.rows - len(rejects) == tally.messages == tally.in_pairs + tally.left_out.total()
