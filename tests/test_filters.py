"""Kept columns: filtering by them, deleting by them, and keys that are bound to them."""

import json
import shutil
import subprocess

import httpx2 as httpx
import numpy as np
import psutil
import pyarrow as pa
import pytest
import torch
from support import argv, chat, dialogue, environment, free_port, kill, saved, wait_for

import reg
from reg import samples
from reg.cli.main import main
from reg.config.training import Retriever
from reg.retrieval import compressed
from reg.retrieval.encoder import Encoder
from reg.retrieval.filters import parse_where
from reg.retrieval.index import Shard
from reg.runtime.storage import Location

pytestmark = pytest.mark.xdist_group("filters")

JOB = dialogue("I lost my job.")


@pytest.fixture(scope="module")
def trained(tiny, tmp_path_factory):
    """A run with no generator, whose conversations belong to two tenants and ten users."""
    folder = tmp_path_factory.mktemp("tenants")
    rows = map(json.loads, samples.CONVERSATIONS.read_text().splitlines()[:40])
    lines = (
        json.dumps(row | {"Tenant": "ab"[n % 2], "user_id": f"u{n % 10}", "note": "x"}) for n, row in enumerate(rows)
    )
    options = [
        f"data.train={saved(folder, chr(10).join(lines))}",
        f"retriever.model={tiny}/encoder",
        "--tagger",
        "ngrams",
    ]
    options.append("data.min_empathy=null")
    assert main(["train", "retriever", "--out", str(folder / "run"), "data.keep=tenant,user_id", *options]) == 0
    return folder / "run"


@pytest.fixture
def copy(trained, tmp_path):
    return shutil.copytree(trained, tmp_path / "run")


def users(run, **where):
    return {exemplar["user_id"] for exemplar in reg.load(run).retrieve(JOB, k=1000, where=where)}


def test_a_filter_gives_the_best_of_its_own_rows(trained):
    bot = reg.load(trained)
    everyone = bot.retrieve(JOB, k=1000)
    assert bot.retrieve(JOB, k=3, where={"Tenant": "a"}) == [one for one in everyone if one["tenant"] == "a"][:3]
    assert "note" not in everyone[0]
    assert (users(trained, tenant="a", user_id=["u1", "u2"]), users(trained, tenant="c")) == ({"u2"}, set())
    for where, problem in (({"team": "a"}, "keeps tenant, user_id"), ({"tenant": None}, "needs a text"), ("a", "map")):
        with pytest.raises(reg.InputError, match=problem):
            bot.retrieve(JOB, where=where)


@pytest.mark.parametrize("share", [0.01, 0.3])
def test_a_compressed_shard_filters_exactly_and_misses_little(monkeypatch, share):
    monkeypatch.setattr(compressed, "_COPIED_ROWS", 0)
    random = np.random.default_rng(0)
    keys = (random.normal(size=(40, 16))[random.integers(40, size=4000)] + random.normal(size=(4000, 16)) / 2).astype(
        "f"
    )
    is_wanted = random.random(len(keys)) < share
    table = pa.table({"conversation_id": ["c"] * len(keys), "tenant": np.where(is_wanted, "a", "b")})
    shard, queries = Shard.build(table, keys, Retriever(exact_up_to=100)), keys[:50]
    found = shard.search(queries, 10, [()] * 50, parse_where({"tenant": "a"}))
    best = np.argsort(-np.where(is_wanted, queries @ keys.T, -np.inf))[:, :10]
    assert all(len(hits) == 10 and is_wanted[[hit.row for hit in hits]].all() for hits in found)
    assert np.mean([len({hit.row for hit in hits} & set(rows)) for hits, rows in zip(found, best, strict=True)]) > 9.5


def test_a_person_is_deleted_though_only_their_own_rows_name_them(copy, tmp_path, capsys):
    text = "ticket,role,user_id,tenant,text\nt1,customer,10,a,My zebra is ill\nt1,agent,77,a,Poor zebra"
    assert main(["index", "add", str(copy), str(file := saved(tmp_path, text))]) == 0
    assert users(copy, user_id=10) == {"10"}
    assert main(["index", "remove", str(copy), "--where", "user_id=10"]) == 0
    assert main(["index", "add", str(copy), str(file)]) == 0
    assert "zebra" not in str(reg.load(copy).retrieve(JOB, k=1000))
    capsys.readouterr()
    assert main(["index", "list", str(copy), "--where", "tenant=b", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["kept"]["user_id"].keys() == {"u1", "u3", "u5", "u7", "u9"}


def test_one_tenants_id_does_not_replace_anothers(copy, tmp_path, capsys):
    name = reg.load(copy).retrieve(JOB, where={"tenant": "a"})[0]["conversation_id"]
    assert main(["index", "add", str(copy), str(saved(tmp_path, chat("Hi", "Hello", id=name, tenant="b")))]) == 2
    assert "with another tenant" in capsys.readouterr().err
    assert main(["index", "add", str(copy), str(saved(tmp_path, chat("Hi", "Hello"))), "--keep", "plan"]) == 2
    assert "no such column" in capsys.readouterr().err


def test_splitting_anew_keeps_every_exemplar_and_its_score(copy):
    def everything():
        return sorted(
            (one["conversation_id"], one["turn"], one["score"]) for one in reg.load(copy).retrieve(JOB, k=1000)
        )

    before = everything()
    for count in (64, 3):
        assert main(["index", "split", str(copy), "--shards", str(count)]) == 0
        assert (everything(), len(list(copy.glob("index/*/shard-*")))) == (before, count)


def test_keys_are_bound_to_tenants_and_only_the_admin_edits(copy):
    env = environment(REG_API_KEYS='{"key-a": {"tenant": "a"}}', REG_ADMIN_KEY="root")
    words = argv("serve", copy, "--port", port := free_port())
    process = psutil.Popen(words, env=env, stdout=subprocess.PIPE, text=True)

    def post(key, route, **body):
        return httpx.post(f"http://127.0.0.1:{port}/v1/{route}", json=body, headers={"Authorization": f"Bearer {key}"})

    def found(key="key-a", **body):
        return post(key, "retrieve", messages=JOB, k=100, **body).json()["exemplars"]

    try:
        assert "Serving" in process.stdout.readline()
        assert {one["tenant"] for one in found()} == {"a"}
        assert (found(where={"user_id": "u1"}), "user_id" in found()[0]) == ([], False)
        assert post("key-a", "retrieve", messages=JOB, where={"TENANT": ["a", "b"]}).status_code == 403
        assert post("key-a", "retrieve", messages=JOB, where={"team": "a"}).status_code == 400
        assert post("key-b", "retrieve", messages=JOB).status_code == 401
        assert "only retrieves" in post("key-a", "chat/completions", messages=JOB).text

        rows = [json.loads(chat("Hi there", "Hello", id="new", tenant="a", user_id="u99"))]
        assert post("key-a", "index/add", rows=rows).status_code == 403
        assert main(["index", "split", str(copy), "--shards", "5"]) == 0
        assert post("root", "index/add", rows=rows).json()["added"] == 1
        wait_for(lambda: found(where={"user_id": "u99"}), 30)
        assert post("root", "index/remove", where={"user_id": "u99"}).json()["removed"] == 1
        wait_for(lambda: not found(where={"user_id": "u99"}), 30)
        assert post("root", "index/remove").status_code == 400
    finally:
        kill(process)


def test_an_encoder_brings_its_pooling_and_its_prompt(tiny, tmp_path):
    folder = shutil.copytree(tiny / "encoder", tmp_path / "encoder")
    saved(folder, json.dumps([{"type": "sentence_transformers.models.Pooling", "path": "1_Pooling"}]), "modules.json")
    saved(folder, '{"pooling_mode_cls_token": true, "pooling_mode_mean_tokens": false}', "1_Pooling/config.json")
    saved(folder, '{"prompts": {"query": "so "}}', "config_sentence_transformers.json")
    Encoder.pretrained(str(folder), 8).save(tmp_path / "stored")
    encoder = Encoder.load(Location.of(tmp_path / "stored"), int8=True)
    tokens = encoder.tokenizer("so " + "my day " * 3, return_tensors="pt")
    expected = torch.nn.functional.normalize(encoder.model(**tokens).last_hidden_state[:, 0]).detach().numpy()
    assert encoder.embed_texts(["my day " * 9, "it"])[:1] == pytest.approx(expected, abs=1e-5)


def added(run, folder, *files):
    header = "ticket,role,user_id,tenant,sent_at,text\n"
    paths = [str(saved(folder, header + "\n".join(rows), f"{n}.csv")) for n, rows in enumerate(files)]
    return main(["index", "add", str(run), *paths])


def exchange(user, tenant, text, time="2025-01-01 10", ticket="t1"):
    return [
        f"{ticket},customer,{user},{tenant},{time}:00,{text}",
        f"{ticket},agent,7,{tenant},{time}:01,Oh dear {tenant}",
    ]


def held(run, **where):
    return str(reg.load(run).retrieve(JOB, k=1000, where=where))


@pytest.mark.parametrize("in_one_file", [False, True])
def test_two_tenants_chats_of_one_id_never_reach_each_other(copy, tmp_path, in_one_file):
    files = [exchange(1, "c", "My zebra is ill"), exchange(2, "d", "My yak is ill", "2025-01-01 11")]
    assert added(copy, tmp_path, *([files[0] + files[1]] if in_one_file else files)) == 0
    assert ("yak" in held(copy, tenant="c"), "zebra" in held(copy, tenant="d")) == (False, False)
    assert main(["index", "remove", str(copy), "--where", "user_id=2"]) == 0
    assert ("yak" in held(copy), "zebra" in held(copy)) == (False, not in_one_file)


def test_a_removal_spares_other_peoples_like_chats_and_ids_narrow_a_filter(copy, tmp_path):
    rows = [row for user in (1, 2, 3) for row in exchange(user, "c", "where is my zebra", ticket=f"t{user}")]
    assert added(copy, tmp_path, rows) == 0
    assert main(["index", "remove", str(copy), "t1", "--where", "tenant=c"]) == 0
    assert users(copy, tenant="c") == {"2", "3"}


def test_a_removed_persons_held_out_conversations_stay_out_of_the_next_run(trained, copy, tiny, tmp_path):
    assert main(["index", "remove", str(copy), "--where", "tenant=b"]) == 0
    corpus = trained.parent / "input"
    options = [f"data.train={corpus}", f"retriever.model={tiny}/encoder", f"data.exclude={copy}", "seed=5"]
    assert main(["train", "retriever", "--out", str(tmp_path / "next"), *options, "--tagger", "ngrams"]) == 0
    of_a = {str(row["conversation_id"]) for row in reg.read(corpus).to_pylist() if row["Tenant"] == "a"}
    found = reg.load(tmp_path / "next").retrieve(JOB, k=1000)
    assert found
    assert {one["conversation_id"] for one in found} <= of_a


def test_the_rest_of_a_chat_does_not_replace_its_start_and_an_empty_night_is_no_error(copy, tmp_path, capsys):
    first, rest = (
        exchange(1, "c", "My zebra is ill"),
        ["t1,customer,1,c,2025-01-01 11:00,Very", "t1,agent,7,c,2025-01-01 11:01,Alas"],
    )
    assert [added(copy, tmp_path, *files) for files in ([first], [rest], [rest[:1]], [first, rest])] == [0, 2, 0, 0]
    assert "give the earlier file too" in capsys.readouterr().err
    assert {one["reply"] for one in reg.load(copy).retrieve(JOB, where={"tenant": "c"})} == {"Oh dear c", "Alas"}
