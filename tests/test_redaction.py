"""One customer's details never reach another."""

import re
import shutil

import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import RELEASED, chat, dialogue, saved

import reg
from reg.cli.main import main
from reg.generation.draft import Draft
from reg.generation.tasks import Completion, SamplingParams
from reg.reply.checking import check_reply
from reg.reply.pipeline import ReplyPipeline
from reg.reply.turn import Output, ReplyRequest, Turn
from reg.run.run import Run
from reg.safety.pseudonyms import stored_id
from reg.safety.redaction import find_details, redact, redact_dialogue, redact_pairs
from reg.search.queries import as_query


@pytest.mark.parametrize(
    ("text", "redacted"),
    [
        ("Mail a.o'b+x@mail.example.co.uk.", "Mail [email]."),
        ("jo @ example.org, jo at example dot org, Www.example.org", "[email], [email], [link]"),
        ("(555) - 123 - 4567 or 555\t123\n4567 at 2001:db8::8a2e:370", "[number] or [number] at [address]"),
        ("in 2019. 2020 was 10.30-11.45", "in 2019. 2020 was 10.30-11.45"),
        ("me [at] example [dot] org", "[email]"),
        ("Call (202) 555-0143, +44 20 7946 0958 or 555.0143!", "Call [number], [number] or [number]!"),
        ("4111 1111 1111 1111 and 4111111111111111, 078-05-1120", "[number] and [number], [number]"),
        ("IBAN GB82 WEST 1234 5698 7654 32 please", "IBAN [account] please"),
        ("From 192.0.2.7, see https://example.org/reset?token=abc.", "From [address], see [link]."),
        *((text, text) for text in ("On 2024-03-01 10:30 or 1/2/2024", "$1,250,000 in 1990-1995", "I am 34 @ home")),
    ],
)
def test_redaction(text, redacted):
    assert redact(text) == redacted == redact(redacted)


@pytest.mark.parametrize(
    ("text", "detail"),
    [
        ("see linkedin.com/in/tom-baker-19", "tom-baker"),
        ("write to sam at hotmail.com", "sam"),
        ("the password is Tulip77!", "Tulip77"),
        ("dm me @tom.baker", "tom.baker"),
        ("it is fe80::2a", "fe80"),
        ("ring 900 000 000", "900"),
        ("Hi, this is Amara Okafor again", "Okafor"),
        ("thanks priya, that helped", "priya"),
        ("Send it to 48 Larch Avenue, Leeds LS8 2QT please", "Larch"),
        ("my passport number is X4821937", "4821937"),
        ("My national insurance number is QQ 12 34 56 C", "34"),
        ("my date of birth is 14/02/1987", "1987"),
    ],
)
def test_a_detail_goes(text, detail):
    assert detail not in redact(text)


@pytest.mark.parametrize(
    "text",
    [
        "see you @ 6.45",
        "3 @ 12.99 each",
        "2025-06-01 - 2025-06-09",
        "it came on 01/02/25 09:15",
        "June 9 2025 11 am",
        "it costs £1200-1800 a year",
        "I will mark the bill as paid, and hope it helps.",
        "My password is not working",
    ],
)
def test_what_only_looks_personal_stays(text):
    assert redact(text) == text


@given(st.lists(st.sampled_from(["Maria", "İ", " ", "\n", "@", "[name]", "555-0143", "1 May", ".", "😀", "a.org/b"])))
def test_details_are_in_order_and_apart(pieces):
    [spans] = find_details([text := "".join(pieces)])
    ends = [0, *(position for span in spans for position in span[:2]), len(text)]
    assert ends == sorted(ends)


@pytest.mark.parametrize(
    "name",
    ["007", "sample-003", "hit:0_conv:1", "jan.csv:4711", "ticket-10023456", "123e4567-e89b-12d3-a456-426614174000"],
)
def test_an_ordinary_id_stays(name):
    assert stored_id(name) == name


@pytest.mark.parametrize(
    "name", ["1-555-123-4567", "(555)123-4567", "0412 345 678", "06 12 34 56 78", "sms-555-123-4567", "378282246310005"]
)
def test_a_phone_or_card_number_is_no_id(name):
    assert re.fullmatch(r"anon-\w{16}", stored_id(name))
    assert stored_id("T-2024-000123") == "T-2024-000123"


@pytest.mark.parametrize(
    ("answer", "stored"), [("cedar hollow", "[secret]"), ("4082", "[secret]"), ("not sure", "not sure")]
)
def test_a_bare_answer_to_a_request_for_a_secret_goes(answer, stored):
    assert redact_dialogue(dialogue("Hi", "What is your memorable word or PIN?", answer))[-1]["content"] == stored
    assert redact_dialogue(dialogue("Hi", "Which colour?", "cedar hollow"))[-1]["content"] == "cedar hollow"
    pair = {"context": dialogue("What is my temporary password?"), "reply": answer}
    assert redact_pairs(pa.Table.from_pylist([pair]))["reply"].to_pylist() == [stored]


def test_a_query_keeps_the_name_that_it_is_about_and_no_other():
    query = as_query("I'm Maria Lopez. My sister Priya asks when Ada Lovelace was born")
    assert query == "I'm My sister asks when Ada Lovelace was born"


def test_a_new_run_holds_no_detail(tiny, tmp_path):
    said = ["I'm Maria Lopez, at 48 Larch Avenue.", "Thanks, Maria. I will ring 020 7946 0958."]
    source = saved(tmp_path, "".join(chat(*said, f"Order {n}", "Ok", id=f"m{n}@example.org") for n in range(12)))
    words = [f"data.train={source}", f"retriever.model={tiny}/encoder", "--tagger", "ngrams"]
    assert main(["train", "retriever", "--out", str(tmp_path / "run"), *words]) == 0
    run = Run.open(tmp_path / "run")
    stored = str([file.read_table().drop_columns("topic").to_pylist() for file in run.exemplar_files])
    assert "Thanks, [name]." in stored
    assert not [detail for detail in ("Maria", "Larch", "7946", "example.org") if detail in stored]
    assert not run.needs_redaction


@pytest.mark.parametrize("release", ["1", "2"])
def test_an_older_runs_exemplars_are_redacted_and_its_files_stay(tmp_path, release):
    folder = shutil.copytree(RELEASED / release / "run", tmp_path / "run")
    run = Run.open(folder)
    for file in run.exemplar_files:  # as that release would have stored these
        table = file.read_table()
        for name, value in (
            ("reply", "Hi Maria Lopez, I wrote to maria@example.org"),
            ("conversation_id", "m@example.org"),
        ):
            table = table.set_column(table.column_names.index(name), name, pa.array([value] * len(table)))
        file.write_table(table)
    manifest = run.layout.manifest.read_json()
    run.layout.manifest.write_json(manifest | {"files": manifest["files"] | run.layout.sizes(*run.shards)})

    before = {file: file.read_bytes() for file in run.folder.files()}
    exemplars = reg.load(folder).reply(dialogue("I lost my job.")).exemplars
    assert exemplars[0]["reply"] == "Hi [name], I wrote to [email]"
    assert "example.org" not in str(exemplars)
    assert {file: file.read_bytes() for file in run.folder.files()} == before


@pytest.mark.parametrize(
    ("written", "shown"),
    [
        ("Hi [name], I'm so sorry.", "Hi, I'm so sorry."),
        ("That is hard, Mrs. [name]. What happened?", "That is hard. What happened?"),
        ("[name], how is [name]'s dog? Did you tell [name]?", "how is their dog? Did you tell them?"),
        ("Hello Maria Lopez, I'm so sorry.", "Hello, I'm so sorry."),
        ("I hope that Priya feels better.", "I hope that Priya feels better."),
    ],
)
def test_a_reply_has_no_name_but_the_users_own(written, shown):
    assert check_reply(written, Draft(dialogue("My sister Priya is ill.")), may_leak=True) == shown


def test_a_thing_that_was_taken_for_a_person_loses_only_its_name():
    written = "Use an [name] voucher, a [name] order or our [name] form."
    assert check_reply(written, Draft(dialogue("Hi")), may_leak=False) == "Use a voucher, an order or our form."


PHRASES = [
    "Hi",
    "This is",
    "an",
    "the",
    "My name is",
    "I am",
    "Mr.",
    "[name]",
    "[name],",
    "[name].",
    "[name]'s",
    "-",
    "sorry,",
    "ok.",
]


@given(st.lists(st.sampled_from(PHRASES), max_size=6))
def test_a_stream_adds_up_to_the_mended_reply(phrases):
    written, pieces, draft = " ".join(phrases), [], Draft(dialogue("Hi"))
    output = Output(SamplingParams(), pieces.append)
    for end in range(len(written)):
        output.update(check_reply(written[:end], draft, may_leak=False))
    output.finish(Completion(check_reply(written, draft, may_leak=False)))
    assert "".join(pieces) == output.future.result().text


@pytest.mark.parametrize(("release", "is_whole"), [("1", True), ("4", False)])
def test_a_generator_that_may_leak_is_not_streamed(release, is_whole):
    pieces, run = [], Run.open(RELEASED / release / "run")
    turn = Turn(ReplyRequest(dialogue("I lost my job.")), lambda _, piece: pieces.append(piece))
    ReplyPipeline(run, run.reply_config({"check.harm": None})).submit([turn])
    assert turn.outputs[0].future.result(60).text == "".join(pieces)
    assert (len(pieces) == 1) == is_whole
