import csv
import hashlib
import io
import json
import tarfile
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import chat, dialogue, saved

import reg
from reg.attributes.tagger import LoadedTagger, with_tags
from reg.attributes.tagger_model import TaggerModel
from reg.config.reading import Options
from reg.corpus import tagged
from reg.corpus.reader import read_whole
from reg.corpus.sources import empathetic
from reg.runtime.storage import Location

HEADER = "conv_id,utterance_idx,context,prompt,speaker_idx,utterance,selfeval,tags"
ROWS = [
    'c1,1,sad,the situation,9,My "best friend moved_comma_ far away.,,',
    "c1,2,sad,the situation,4,Oh no. Where to?,5|5|5_4|4|4,,one|two|three",
    "c1,3,sad,the situation,9,Peru.,,",
    "c2,1,proud,another,4,I won!,,",
]
ED = "\n".join([HEADER, *ROWS]) + "\n"
ED_PAIRS = [
    {
        "conversation_id": "c1",
        "turn": 2,
        "context": dialogue('My "best friend moved, far away.'),
        "reply": "Oh no. Where to?",
        "emotion": "sad",
    }
]


def by_spreadsheet(separator, quoting=csv.QUOTE_MINIMAL):
    text = io.StringIO()
    csv.writer(text, delimiter=separator, quoting=quoting).writerows(row.split(",")[:8] for row in [HEADER, *ROWS])
    return text.getvalue()


@pytest.mark.parametrize(
    "text",
    [
        ED,
        "\ufeff" + ED.replace("\n", "\r\n"),
        "Export of March\n\n" + ED.replace("\nc2", "\n,,,,,,,\n\nc2"),
        ED.replace(HEADER, HEADER.upper()),
        "\n".join([HEADER, *reversed(ROWS)]),
        by_spreadsheet(","),
        by_spreadsheet(";"),
        by_spreadsheet("\t"),
        by_spreadsheet(",", csv.QUOTE_ALL),
    ],
)
def test_empathetic_dialogues_as_people_save_it(tmp_path, text):
    assert reg.read(saved(tmp_path, text)).to_pylist() == ED_PAIRS


def test_what_is_in_no_pair_is_counted(tmp_path):
    assert read_whole([saved(tmp_path, ED)], Options())[1].tally.line() == (
        "1 pairs in 1 conversations (left out: messages that nobody answered: 2)"
    )


def test_openai_roles_parts_and_runs(tmp_path):
    messages = [
        {"role": "system", "content": "Be kind."},
        {"role": "assistant", "content": "Hello!"},
        {"role": "User", "content": [{"type": "text", "text": "Look."}, {"type": "image_url", "image_url": {}}]},
        {"role": "user", "content": "My cat."},
        {"role": "assistant", "tool_calls": []},
        {"role": "tool", "content": "a cat"},
        {"role": "assistant", "content": "Lovely!"},
    ]
    assert reg.read(saved(tmp_path, json.dumps({"id": "007", "messages": messages}))).to_pylist() == [
        {
            "conversation_id": "007",
            "turn": 3,
            "context": [{"role": "assistant", "content": "Hello!"}, {"role": "user", "content": "Look.\nMy cat."}],
            "reply": "Lovely!",
        }
    ]


def test_ids_are_unique_and_stable(tmp_path):
    first = saved(tmp_path, chat("a", "b", id=1) + chat("c", "d") * 2, "first.jsonl")
    second = saved(tmp_path, chat("e", "f", id=1) + chat("g", "h", id=2), "second.jsonl")
    ids = reg.read([first, second])["conversation_id"].to_pylist()
    derived = reg.read(saved(tmp_path, chat("c", "d")))["conversation_id"][0].as_py()
    assert ids == ["first.jsonl:1", derived, f"{derived}-2", "second.jsonl:1", "2"]


texts = st.text(min_size=1).map(str.strip).filter(bool)


@given(st.lists(texts, min_size=2, max_size=7))
def test_any_text_survives_reading(tmp_path_factory, said):
    line = json.dumps({"messages": dialogue(*said)}, ensure_ascii=False)
    pairs = reg.read(saved(tmp_path_factory.mktemp("read"), line)).to_pylist()
    expected = [(n + 1, dialogue(*said[:n]), said[n]) for n in range(1, len(said), 2)]
    assert [(pair["turn"], pair["context"], pair["reply"]) for pair in pairs] == expected


@pytest.fixture(scope="module")
def tagger():
    return LoadedTagger(TaggerModel.find("ngrams"))


@pytest.mark.parametrize("suffix", tagged.SUFFIXES)
@given(message=texts, reply=texts | st.sampled_from(["=1+1", "'=1", "'tis", "-", "a\r\nb", "007"]))
def test_tagged_pairs_come_back_as_written(tmp_path_factory, tagger, suffix, message, reply):
    folder = tmp_path_factory.mktemp("round-trip")
    table = with_tags(reg.read(saved(folder, chat(message, reply, id="007", emotion="sad"))), tagger)
    tagged.write([table], table.schema, Location.of(folder / f"out{suffix}"))
    assert reg.read(folder / f"out{suffix}").to_pylist() == table.to_pylist()


def test_csv_output_holds_no_formula(tmp_path, tagger):
    table = with_tags(reg.read(saved(tmp_path, chat("Hi", "=SUM(A1)", id="@x"))), tagger)
    tagged.write([table], table.schema, Location.of(tmp_path / "out.csv"))
    [row] = csv.DictReader(io.StringIO((tmp_path / "out.csv").read_text("utf-8-sig")))
    assert (row["conversation_id"], row["reply"]) == ("'@x", "'=SUM(A1)")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("\n \n", "empty"),
        (HEADER, "no pairs"),
        ("name,age\nx,3", "unknown format"),
        (ED + "c3,1,sad,short", "line 6: 4 fields"),
        (ED + "c3,1,sad,x,1,a bare, comma,,", "line 6: 9 fields"),
        (ED + "c3,1,sad,x,1,a bare, comma,5|5|5_5|5|5,", "line 6: 9 fields"),
        (ED + "c3,1,sad,a bare, comma,1,Hi,,", "line 6: 9 fields"),
        (ED + "c3,1,sad,x,1,It cost 1,000,,", "line 6: 9 fields"),
        (ED + "c3,one,sad,x,1,Hi,,", "line 6: utterance_idx"),
        (ED + ROWS[0], "line 6: c1 has utterance_idx 1 twice"),
        (chat("a", "b") + '{"messages": [', "line 2: Invalid JSON"),
        (chat("a", "b") + '{"notes": []}', "line 2: unknown format"),
        ('{"messages": [{"role": "clerk", "content": "x"}]}', "line 1: unknown role 'clerk'"),
        ('{"messages": [{"role": "user", "said": "x"}]}', "line 1: a message has no role or no content"),
        (chat("a", "b", id=1) * 2, "line 2: id '1' is on line 1 too"),
        ('{"messages": ' + "[" * 5000, "1: nested deeper than the limit of 200"),
        (chat(*["x"] * 2001), "limit is 2,000"),
        (chat("a", "b").replace('"b"', '"’"').encode() + b"caf\xe9", "line 2: not UTF-8"),
    ],
    ids=lambda value: str(value)[-24:],
)
def test_bad_files_are_named_with_their_line(tmp_path, content, message):
    with pytest.raises(reg.InputError, match=f"input.*{message}"):
        reg.read(saved(tmp_path, content))


def test_download_by_name_is_checked_and_cached(tmp_path, monkeypatch):
    with tarfile.open(tmp_path / "ed.tar.gz", "w:gz") as archive:
        for split in ("train", "test"):
            archive.add(saved(tmp_path, ED.replace("c1", split)), f"empatheticdialogues/{split}.csv")
    with HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path)) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setattr("pooch.os_cache", lambda name: tmp_path / "cache")
        monkeypatch.setattr(empathetic, "URL", f"http://127.0.0.1:{server.server_port}/ed.tar.gz")
        with pytest.raises(reg.InputError, match="checksum"):
            reg.read("empatheticdialogues")
        monkeypatch.setattr(empathetic, "SHA256", hashlib.sha256((tmp_path / "ed.tar.gz").read_bytes()).hexdigest())
        assert reg.read("empatheticdialogues")["conversation_id"].to_pylist() == ["train"]
        server.shutdown()
    assert reg.read("empatheticdialogues:test")["conversation_id"].to_pylist() == ["test"]
    (tmp_path / "cache").rename(tmp_path / "gone")
    with pytest.raises(reg.InputError, match="download failed"):
        reg.read("empatheticdialogues:test")
