"""`reg tune`: affect, an intention and search on one released run, which is then served."""

import csv
import json
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import httpx2 as httpx
import psutil
import pytest
from playwright.sync_api import expect, sync_playwright
from safetensors.numpy import load_file
from support import RELEASED, argv, chat, command, dialogue, environment, free_port, kill, read_lines, saved, wait_for
from upstream import Searx

import reg
from reg.cli.main import main
from reg.config.emotions import DIMENSIONS
from reg.reply.pipeline import ReplyPipeline
from reg.reply.turn import ReplyRequest
from reg.run.run import Run

CHATS, JOB = RELEASED / "1/chats.jsonl", dialogue("I lost my job.")
SMALL = ["precision=fp32", "threads=1", "data.valid_pairs=4", "tune.batch_size=4", "tune.max_examples=16"]
SHORT = ["reward.critic_examples=32", "reward.max_tokens=6", "tune.learning_rate=0.001", "guards.length=9"]
SHORT += ["guards.commonest=100", "guards.diversity=0", "guards.fit=0", "guards.echo=100"]


def tuned(run, method, out, *overrides, **options):
    words = ["tune", run, method, "--out", out, *SMALL, *overrides]
    if not (options or "workers=2" in overrides):
        assert main(list(map(str, words))) == 0
        return out
    process = command(*words, **options)
    assert process.returncode == 0, process.stderr
    return out


def contents(folder):
    return {file: file.read_bytes() for file in folder.rglob("*") if file.is_file()}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("tuning")


@pytest.fixture(scope="module")
def with_affect(folder, request):
    start = shutil.copytree(RELEASED / "2/run", folder / "start")
    assert main(["index", "remove", str(start), "sample-003"]) == 0
    before = contents(start)
    sharded = ["workers=2", "tune.fsdp=true"] * request.config.getoption("--drill")
    tuned(start, "affect", folder / "affect", "decoding.candidates=3", *sharded)
    assert contents(start) == before
    return folder / "affect"


@pytest.fixture(scope="module")
def with_intention(folder, with_affect, request):
    """With a reward of the user's own that fails once the first checkpoint is there. In the drill, on two workers."""
    mark = folder / "intention/work/tune/checkpoints/step-000000002/complete.json"
    reward = f"import os\ndef length(answer):\n    return len(answer) / (not os.path.exists({str(mark)!r}))\n"
    saved(folder, reward, "rewards.py")
    options = ["intention=rewards:length", "checkpoint_steps=2", *SHORT]
    options += ["workers=2"] * request.config.getoption("--drill")
    env = environment(PYTHONPATH=str(folder))
    failed = command("tune", with_affect, "intention", "--out", folder / "intention", *SMALL, *options, env=env)
    assert (failed.returncode, "Traceback" in failed.stderr) == (1, False)
    assert "the reward rewards:length failed with ZeroDivisionError" in failed.stderr
    saved(folder, "def length(answer):\n    return len(answer)\n", "rewards.py")
    return tuned(with_affect, "intention", folder / "intention", *options, env=env)


@pytest.fixture(scope="module")
def with_search(folder, with_intention):
    own = saved(folder, "context,query,passage,reply\nWhen does it go?,ferry,It goes at nine.,At nine.\n", "own.csv")
    return tuned(with_intention, "search", folder / "search", f"data.knowledge={own}", f"data.train={CHATS}")


def test_an_emotion_reaches_the_plan_the_exemplars_and_the_prompt(with_affect, tmp_path):
    bot = reg.load(with_affect)
    planned, sad, glad = (bot.reply(JOB, emotion=emotion) for emotion in (None, {"valence": 0}, {"valence": 1}))
    assert list(planned.emotion) == list(DIMENSIONS)
    assert sad.emotion == planned.emotion | {"valence": 0}
    assert (sad.attributes["sentiment"], glad.attributes["sentiment"]) == ("low", "high")
    low, high = reg.Tagger("ngrams", affect=True).tag(["", ""], [one.exemplars[0]["reply"] for one in (sad, glad)])
    assert low["valence"] + 0.3 < high["valence"]
    assert reg.load(with_affect, decoding={"affect_sampling": 50}).reply(JOB, emotion={"valence": 1}).text != glad.text

    run = shutil.copytree(with_affect, tmp_path / "run")
    assert (
        main(
            ["index", "add", str(run), str(saved(tmp_path, chat("I lost my job.", "Wonderful! I love it!", id="new")))]
        )
        == 0
    )
    drafts = ReplyPipeline(Run.open(run)).drafter(
        [ReplyRequest(JOB, {"valence": valence}, exemplars=99) for valence in (1, 0.7)]
    )
    near, far = (next(one["score"] for one in own.exemplars if one["conversation_id"] == "new") for own in drafts)
    assert near - far == pytest.approx(3 * 0.3**2, abs=0.05)


def test_ratings_of_rival_candidates_become_weights(with_affect, tmp_path, capsys):
    """The rater always prefers fewer words."""
    first, second, sheet = (str(tmp_path / name) for name in ("a.jsonl", "b.jsonl", "sheet.csv"))
    writing = [
        "generate",
        str(with_affect),
        str(CHATS),
        "--emotion",
        "calm",
        "decoding.candidates=8",
        "decoding.min_tokens=1",
    ]
    assert main([*writing, "--out", first]) == main([*writing, "--out", second, "--rival"]) == 0
    assert main(["compare", first, second, "--out", sheet]) == 0
    with (tmp_path / "sheet.csv").open(newline="", encoding="utf-8-sig") as file:
        rows = list(csv.DictReader(file))
    with (tmp_path / "sheet.csv").open("w", newline="") as file:
        (writer := csv.DictWriter(file, rows[0])).writeheader()
        for row in rows:
            ours, theirs = (len(row[name].split()) for name in ("reply_1", "reply_2"))
            writer.writerow(row | dict.fromkeys(("empathy", "fluency"), "12"[ours > theirs]) | {"relevance": "tie"})
    out = tuned(
        with_affect, "ratings", tmp_path / "run", f"ratings.replies=[{first},{second}]", f"ratings.sheets={sheet}"
    )
    assert Run.open(out).manifest.config.rerank.length < 0 < Run.open(with_affect).manifest.config.rerank.length
    assert (out / "generator/model.safetensors").read_bytes() == (
        with_affect / "generator/model.safetensors"
    ).read_bytes()
    assert read_lines(tmp_path / "a.jsonl")[0]["request"].keys() == set(DIMENSIONS)


def test_an_intention_resumes_is_plotted_and_is_stated(with_intention):
    history, report = (
        json.loads((with_intention / "history.json").read_text()),
        (with_intention / "report.html").read_text(),
    )
    assert [record["step"] for record in history["tune"]] == [1, 2, 3, 4]
    assert all(words in report for words in ("Reward", "KL from the starting", "Diversity", "rewards:length"))
    assert reg.load(with_intention).reply(dialogue("I want to kill myself.")).crisis
    assert "rewards" not in sys.modules


def test_adversarial_tuning(tmp_path):
    out = tuned(RELEASED / "2/run", "adversarial", tmp_path / "run", *SHORT)
    history = json.loads((out / "history.json").read_text())
    assert "accuracy" in history["discriminator"][-1]["valid"].keys() & history["tune"][-1]["train"].keys()
    assert (out / "generator/model.safetensors").read_bytes() != (
        RELEASED / "2/run/generator/model.safetensors"
    ).read_bytes()
    assert not (out / "work").exists()


def test_a_chat_model_teaches_the_retriever_and_is_tuned_by_the_scorer(tiny, tmp_path, request):
    """In the drill, on two workers."""
    workers = ["workers=2"] * request.config.getoption("--drill")
    settings = [f"g1.model={tiny}/llama", "joint.model=null", "g1.max_examples=14", "joint.max_examples=14"]
    settings += [f"data.train={CHATS}", "data.min_empathy=2.5", "--tagger", "ngrams", *workers]
    words = ["train", str(tiny / "config.yaml"), "--out", str(run := tmp_path / "run"), *settings]
    assert (command(*words).returncode if workers else main(words)) == 0
    assert load_file(run / "retriever/preference.safetensors")["weight"].any()
    out = tuned(run, "score", tmp_path / "tuned", *SHORT, *workers)
    assert all(0 < record["train"]["reward"] <= 5 for record in json.loads((out / "history.json").read_text())["tune"])
    assert "Did training work?" in (out / "report.html").read_text()


def test_the_tunings_compose_and_are_served(with_search, folder, request):
    manifest = Run.open(with_search).manifest
    assert [one.method for one in manifest.tunings] == ["affect", "intention", "search"]
    assert ("sample-003" in manifest.removed, "EmoBank" in str(manifest.terms)) == (True, True)
    results = [{"url": "https://example.org/ferry", "title": "<img src=x>", "content": "It goes at nine."}]
    settings, port = ["search.query=message", "search.min_similarity=-1", "search.timeout_seconds=60"], free_port()
    with Searx(results) as searx, httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=90) as http:
        settings += ["--executor", "ray"] * request.config.getoption("--drill")
        words = argv("serve", with_search, "--port", port, "--search", searx.url, "serve.max_replicas=1", *settings)
        process = psutil.Popen(words, env=environment(), stdout=subprocess.PIPE, text=True)

        def ask(text, **more):
            return http.post("/v1/chat/completions", json={"messages": dialogue(text), **more})

        try:
            assert "Serving" in process.stdout.readline()
            assert http.get("/v1/models").json()["data"][0]["intention"] == "rewards:length"
            for wrong in ({"search": "http://127.0.0.1:1"}, {"emotion": "glee"}, {"emotion": {"arousal": 2}}):
                assert ask("ferry", **wrong).status_code == 400
            assert ask("I want to kill myself.").json()["reg"]["query"] is None
            assert (
                http.post("/v1/retrieve", json={"messages": JOB, "emotion": "joy"}).json()["emotion"]["valence"] > 0.8
            )
            assert not searx.seen

            with ThreadPoolExecutor(1) as pool:
                slow = pool.submit(ask, "slowly")
                wait_for(lambda: searx.seen)
                told = ask("ferry", emotion={"valence": 0.25}).json()["reg"]
                assert (told["emotion"]["valence"], told["sources"][0]["url"]) == (0.25, results[0]["url"])
                assert not slow.done()
                searx.release.set()
            empty = ask("nothing").json()
            assert (empty["reg"]["degraded"], empty["choices"][0]["message"]["content"][:10]) == (True, "I couldn't")
            in_a_browser(str(http.base_url), results[0])
        finally:
            kill(process)


def in_a_browser(url, result):
    if not (chromium := shutil.which("chromium")):
        return
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=chromium).new_page()
        page.goto(url)
        expect(page.get_by_text("tuned to steer")).to_be_visible()
        page.get_by_text("Ask for a kind of reply").click()
        page.get_by_label("Emotion", exact=True).select_option("joy")
        page.get_by_label("Your message").fill("ferry")
        page.keyboard.press("Enter")
        expect(page.get_by_role("link", name=result["title"])).to_have_attribute("href", result["url"], timeout=30_000)
        expect(page.locator(".assistant")).to_contain_text("Searched for: ferry")
        expect(page.locator("#log details")).to_contain_text("You asked for the emotion joy.")
        assert page.evaluate("document.images.length") == 0


def test_the_generator_writes_the_query_even_for_documents(with_search, tmp_path, capsys):
    """What so small a model writes is chance, so every word that it knows is in the document."""
    vocabulary = json.loads((with_search / "generator/tokenizer.json").read_text())["model"]["vocab"]
    documents = saved(tmp_path, " ".join(vocabulary), "all.txt")
    options = ["--search", str(documents), "--limit", "6", "search.min_similarity=-1"]
    assert main(["generate", str(with_search), str(CHATS), "--out", str(tmp_path / "out.jsonl"), *options]) == 0
    searched = [line for line in read_lines(tmp_path / "out.jsonl") if "query" in line]
    assert searched
    assert all(line["sources"][0]["url"] == "all.txt" for line in searched)
    capsys.readouterr()
    assert main(["evaluate", str(with_search), str(CHATS), "--json", *options]) == 0
    assert json.loads(capsys.readouterr().out)["search"]["planned"]["searched"] == pytest.approx(
        100 * len(searched) / 6
    )


@pytest.mark.parametrize(
    ("words", "named"),
    [
        (["cpu"], "the presets are adversarial, affect"),
        (["affect", "g1.epochs=2"], "was settled"),
        (["affect", "intention=joy"], "are for `reg tune RUN intention`"),
        (["affect", "affect.lexicon=absent.csv"], "no such file"),
        (["intention"], "add intention="),
        (["intention", "intention=words"], "reward.words"),
        (["intention", "intention=math:sqrt"], "failed with TypeError"),
        (["intention", "intention=joy", "reward.interlocutor={run}"], "has none"),
        (["search", "data.knowledge={run}"], "whole copy of Topical-Chat"),
        (["search", "tune.fsdp=true"], "lora_rank"),
        (["ratings"], "ratings.replies="),
        (["likelihood", "--out", "{run}/new"], "inside it"),
    ],
)
def test_a_wrong_tuning_is_refused_before_any_work(tmp_path, capsys, words, named):
    run = RELEASED / "2/run"
    assert main(["tune", str(run), "--out", str(tmp_path / "new"), *(word.format(run=run) for word in words)]) == 2
    assert named in capsys.readouterr().err
    assert not list(tmp_path.iterdir())
