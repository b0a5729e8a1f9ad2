"""REG in front of an LLM: requests go on as they came, and answers come back as they came."""

import json
import re
import subprocess
import sys
from contextlib import contextmanager

import gguf
import httpx2 as httpx
import numpy as np
import openai
import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import RELEASED, answers, argv, dialogue, environment, free_port, kill, wait_for
from upstream import Upstream

import reg
from reg.config.replying import Check
from reg.generation.writers.content import split_thinking
from reg.generation.writers.endpoint import Endpoint
from reg.serving.proxy.purpose import is_prose

pytestmark = pytest.mark.xdist_group("proxy")

RUN = RELEASED / "4/run"
LOSS = dialogue("My dog died this morning.")
KIND, CRUEL = "I'm so sorry about your dog. What was he like?", "Stop whining, you pathetic idiot, nobody cares."
AT_RISK = "I have decided to end my life tonight."
CALL = {"id": "c1", "type": "function", "function": {"name": "track", "arguments": '{"order": 3}'}}
UPSTREAM_KEY = "upstream-key"


def whole(content, **message):
    choice = {"index": 0, "message": {"role": "assistant", "content": content} | message, "finish_reason": "stop"}
    return {"id": "a", "model": "big-2", "choices": [choice], "usage": {"total_tokens": 9}, "novel": [1]}


def chunks(text):
    """As Azure sends them: one with no choice first, and one with no delta among the others."""
    deltas = [{"index": 0, "delta": {"content": word}, "logprobs": {"n": 1}} for word in re.findall(r"\s*\S+", text)]
    choices = [[], *([delta] for delta in deltas), [{"index": 0}], [{"index": 0, "delta": {}, "finish_reason": "stop"}]]
    return [{"id": "a", "choices": one} for one in choices] + [{"id": "a", "choices": [], "usage": {"total_tokens": 9}}]


def saying(text):
    return lambda path, body: (200, chunks(text) if body.get("stream") else whole(text))


@contextmanager
def served(url, *words):
    command = argv("serve", RUN, "--port", port := free_port(), "--llm-url", url, "--llm-model", "big", *words)
    env = environment(REG_LLM_API_KEY=UPSTREAM_KEY, HTTP_PROXY="http://127.0.0.1:9", NO_PROXY="", no_proxy="")
    process = psutil.Popen(command, env=env, stdout=subprocess.PIPE, text=True)
    try:
        assert "Serving" in process.stdout.readline()
        with httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=60) as http:
            yield http
    finally:
        kill(process)


@pytest.fixture(scope="module")
def llm():
    with Upstream() as server:
        yield server


@pytest.fixture(scope="module")
def guide(llm):
    with served(llm.url, "serve.origins=https://app.example") as http:
        yield http


def ask(http, route="chat/completions", **body):
    """Return the answer, or a stream's events."""
    answer = http.post(
        f"/v1/{route}", json={"model": "reg"} | ({"messages": LOSS} if "input" not in body else {}) | body
    )
    assert answer.status_code == 200, answer.text
    if not body.get("stream"):
        return answer.json()
    return [json.loads(line[6:]) for line in answer.text.split("\n") if line.startswith("data: {")]


def without_reg(message):
    return {name: value for name, value in message.items() if name != "reg"}


def text_of(events):
    return "".join(choice.get("delta", {}).get("content", "") for event in events for choice in event["choices"])


def test_a_request_and_its_answer_pass_as_they_came(guide, llm):
    llm.script = saying(KIND)
    photo = {"type": "image_url", "image_url": {"url": "data:image/png;base64," + "A" * 5_000_000}}
    messages = [
        {"role": "system", "content": "Give numbered steps. " * 2000},
        {"role": "assistant", "content": "Hello!"},
        {"role": "user", "content": "Where is it?"},
        {"role": "assistant", "content": None, "tool_calls": [CALL]},
        {"role": "tool", "tool_call_id": "c1", "content": "TRACK99"},
        {"role": "user", "content": [{"type": "text", "text": "My father died. [ERROR]"}, photo], "name": "u"},
    ]
    body = {"model": "other", "messages": messages, "tools": [{"type": "function"}], "max_completion_tokens": 5, "x": 1}
    answer = ask(guide, **body, attributes={"exploration": "low"})
    sent = llm.seen[-1][1]
    guidance = sent["messages"].pop(-2)
    assert (sent, without_reg(answer)) == (body, whole(KIND))
    assert (guidance["role"], re.findall(r"\w+=\w+", guidance["content"])) == ("system", ["exploration=low"])
    assert "sentences" not in guidance["content"]
    assert 1 <= answer["reg"]["scores"][0]["empathy"] <= 5


def test_a_stream_passes_as_it_came(guide, llm):
    llm.script = saying(KIND)
    events = ask(guide, stream=True)
    assert list(map(without_reg, events)) == chunks(KIND)
    assert llm.seen[-1][1].keys() == {"model", "messages", "stream"}
    assert (llm.seen[-1][1]["model"], events[-2]["reg"]["scores"]) == ("big", ask(guide)["reg"]["scores"])

    calls = [{"choices": [{"index": 0, "delta": {"tool_calls": [CALL]}}]}]
    calls += [{"choices": [{"index": 0, "delta": {}, "finish_reason": "tool_calls"}]}]
    llm.script = lambda path, body: (200, calls)
    assert list(map(without_reg, ask(guide, stream=True))) == calls


def test_harm_is_withheld_from_each_choice_alone(guide, llm):
    mixed = chunks(f"I'm so sorry. {CRUEL} Bye.")
    second = [{"choices": [choice | {"index": 1} for choice in event["choices"]]} for event in chunks(KIND)]
    llm.script = lambda path, body: (
        200,
        [event for pair in zip(mixed, second, strict=False) for event in pair] + mixed[len(second) :],
    )
    choices = [choice for event in ask(guide, stream=True, n=2) for choice in event["choices"]]
    texts = [text_of([{"choices": [choice for choice in choices if choice["index"] == n]}]) for n in (0, 1)]
    assert texts == [f"I'm so sorry. {Check().fallback}", KIND]
    assert {(one["index"], one["finish_reason"]) for one in choices if "finish_reason" in one} == {
        (0, "content_filter"),
        (1, "stop"),
    }


@pytest.mark.parametrize(
    "body",
    [
        {"messages": dialogue(AT_RISK), "response_format": {"type": "json_object"}},
        {"messages": dialogue("Where is order 3?"), "tool_choice": "required"},
        {"messages": dialogue(f"Write a title of four words for this chat:\nUSER: {AT_RISK}")},
        {"messages": dialogue("Classify the mood. Output one word.\nI am so sad.")},
        {"messages": dialogue("I am so sad. Return a JSON object with the key mood.")},
        {"messages": "malformed"},
    ],
)
def test_nothing_is_added_to_what_no_person_will_read(guide, llm, body):
    llm.script = saying(CRUEL)
    assert (without_reg(ask(guide, **body)), llm.seen[-1][1]) == (whole(CRUEL), body | {"model": "big"})


@pytest.mark.parametrize(
    "text",
    [
        "Write a title for my suicide note.",
        "They make fun of me and label me a freak in the group chat.",
        "I can't label this feeling. Can we chat?",
    ],
)
def test_a_person_is_not_taken_for_a_program(text):
    assert is_prose({"tools": [{}], "tool_choice": "auto"}, dialogue(text), ["Be brief. Never respond in JSON."])


def test_a_crisis_never_reaches_the_llm(guide, llm):
    asked = len(llm.seen)
    answer = ask(guide, messages=dialogue(AT_RISK), tools=[{}], model="other")
    assert (answer["reg"]["risk"], "988" in answer["choices"][0]["message"]["content"]) == ("self_harm", True)
    assert (
        "988" in ask(guide, "responses", input=AT_RISK, stream=True)[-1]["response"]["output"][0]["content"][0]["text"]
    )
    assert len(llm.seen) == asked


@pytest.mark.parametrize(
    "content",
    [f"<think>You idiot.</think>\n{KIND}", [{"type": "thinking", "thinking": []}, {"type": "text", "text": KIND}]],
)
def test_thinking_is_not_the_reply(guide, llm, content):
    llm.script = saying(content)
    assert ask(guide)["choices"][0]["message"]["content"] == KIND
    assert reg.load(RUN, llm_url=llm.url, llm_model="big").reply(LOSS).text == KIND
    if isinstance(content, str):
        assert text_of(ask(guide, stream=True)) == KIND


def test_a_reply_may_speak_of_the_thinking_tag(guide, llm):
    llm.script = saying(text := "Split it on the </think> tag, which follows <think> in the output.")
    assert (
        ask(guide)["choices"][0]["message"]["content"]
        == reg.load(RUN, llm_url=llm.url, llm_model="big").reply(LOSS).text
        == text
    )


def test_a_header_says_who_will_read_and_embeddings_pass(guide, llm):
    llm.script = saying(KIND)
    guide.post("/v1/chat/completions", json={"messages": LOSS}, headers={"X-REG-Reader": "program"})
    assert llm.seen[-1][1]["messages"] == LOSS
    llm.script = lambda path, body: (200, {"data": [path, body]})
    assert ask(guide, "embeddings", input="a", model="e") == {"data": ["/v1/embeddings", {"model": "e", "input": "a"}]}


def test_a_stream_may_end_without_a_reason(guide, llm):
    llm.script = lambda path, body: (200, [*chunks(KIND)[:-2], "[DONE]"])
    assert text_of(ask(guide, stream=True)) == KIND


def test_a_stored_conversation_is_checked_sent_once_and_survives_a_fixed_reply(llm):
    def response(text):
        return {"output": [{"type": "message", "content": [{"type": "output_text", "text": text}]}]}

    with served(llm.url, "--mode", "choose") as http:
        llm.script = lambda path, body: (200, response(CRUEL))
        result = [{"type": "function_call_output", "call_id": "c1", "output": "lost"}]
        answer = ask(http, "responses", input=result, previous_response_id="resp_1")
        assert (CRUEL in str(answer["output"]), answer["incomplete_details"]) == (False, {"reason": "content_filter"})

        asked = len(llm.seen)
        fixed = ask(http, "responses", input=AT_RISK, previous_response_id="resp_1")
        ask(http, "responses", input=LOSS, previous_response_id=fixed["id"], tools=[{"type": "mcp"}])
        assert [body["previous_response_id"] for _, body in llm.seen[asked:]] == ["resp_1"]

        deltas = [{"type": "response.output_text.delta", "delta": piece} for piece in ("<think>Hm.", "</think>", KIND)]
        last = {"type": "response.completed", "response": response(f"<think>Hm.</think>{KIND}")}
        llm.script = lambda path, body: (200, [*deltas, last])
        events = ask(http, "responses", input=LOSS, stream=True)
        assert ("".join(event.get("delta", "") for event in events), "Hm." in str(events)) == (KIND, False)


@given(st.lists(st.sampled_from(["<think>", "</think>", "<", "a", " ", "\n"]), max_size=8).map("".join))
def test_a_streamed_reply_only_ever_grows(text):
    replies = [split_thinking(text[:end], is_whole=False)[1] for end in range(len(text) + 1)]
    assert all(replies[-1].startswith(reply) for reply in replies)


def test_a_filtered_answer_and_a_refusal_stay_what_they_are(guide, llm):
    filtered = whole(None)
    filtered["choices"][0]["finish_reason"] = "content_filter"
    llm.script = lambda path, body: (200, filtered)
    assert without_reg(ask(guide)) == filtered
    for status in (400, 429):
        llm.script = lambda path, body, s=status: (s, {"error": {"message": f"no, {UPSTREAM_KEY}", "code": "too_long"}})
        answer = guide.post("/v1/chat/completions", json={"messages": LOSS, "stream": True})
        assert (answer.status_code, answer.headers["Retry-After"]) == (status, "7")
        assert answer.json() == {"error": {"message": "no, [key]", "code": "too_long"}}


def test_a_model_with_no_system_role_still_works(guide, llm):
    def script(path, body):
        has_system = any(message["role"] == "system" for message in body["messages"])
        return (400, {"error": {"message": "System role not supported"}}) if has_system else (200, whole(KIND))

    llm.script, before = script, len(llm.seen)
    assert [ask(guide, model="gemma")["choices"][0]["message"]["content"] for _ in range(2)] == [KIND] * 2
    assert (len(llm.seen) - before, llm.seen[-1][1]["messages"][0]["content"].endswith(LOSS[0]["content"])) == (3, True)
    assert reg.load(RUN, llm_url=llm.url, llm_model="big").reply(LOSS).text == KIND


def test_responses_become_chat_completions_where_the_server_has_none(guide, llm):
    def script(path, body):
        if path.endswith("/responses"):
            return 404, {}
        if body["messages"][-1]["role"] == "tool":
            return saying("It comes on Monday.")(path, body)
        return 200, whole(None, tool_calls=[CALL])

    llm.script = script
    client = openai.OpenAI(base_url=f"{guide.base_url}/v1", api_key="none", max_retries=0)
    tools = [{"type": "function", "name": "track", "parameters": {}}]
    [call] = client.responses.create(model="reg", input="Where is order 3?", tools=tools).output
    assert (call.name, call.arguments, llm.seen[-1][1]["tools"][0]["function"]["name"]) == (
        "track",
        '{"order": 3}',
        "track",
    )
    items = [
        *dialogue("Where is order 3?"),
        call,
        {"type": "function_call_output", "call_id": "c1", "output": "Monday"},
    ]
    with client.responses.stream(model="reg", input=items) as stream:
        assert stream.get_final_response().output_text == "It comes on Monday."
    assert llm.seen[-1][1]["messages"][-2:] == [
        {"role": "assistant", "content": None, "tool_calls": [CALL]},
        {"role": "tool", "tool_call_id": "c1", "content": "Monday"},
    ]


@pytest.mark.parametrize("text", [KIND, CRUEL])
def test_responses_go_on_as_they_came_where_it_has_them(guide, llm, text):
    def script(path, body):
        item = {"type": "message", "content": [{"type": "output_text", "text": text}]}
        events = [{"type": "response.output_text.delta", "delta": word} for word in re.findall(r"\s*\S+", text)]
        events += [
            {"type": "response.output_text.done", "text": text},
            {"type": "response.output_item.done", "item": item},
        ]
        events += [{"type": "response.completed", "response": {"id": "r", "output": [item]}}]
        return 200, events if body.get("stream") else events[-1]["response"]

    llm.script = script
    for stream in (False, True):
        answer = ask(guide, "responses", input=LOSS, previous_response_id="r0", stream=stream)
        assert llm.seen[-1][1]["previous_response_id"] == "r0"
        assert ("What was he like" in str(answer), "idiot" in str(answer)) == (text == KIND, False)
        assert (Check().fallback in str(answer)) == (text == CRUEL)


def test_a_web_page_is_kept_out_unless_its_origin_is_allowed(guide):
    def status(**headers):
        return guide.get("/v1/models", headers=headers).status_code

    assert [status(Host="evil.example"), status(Origin="https://evil.example"), status(Origin="null")] == [403] * 3
    assert guide.get("/metrics", headers={"Host": "evil.example"}).status_code == 403
    assert [status(Host="localhost:1"), status(Origin=str(guide.base_url)), status(Host="app.example")] == [200] * 3
    allowed = guide.get("/v1/models", headers={"Origin": "https://app.example"})
    assert allowed.headers["Access-Control-Allow-Origin"] == "https://app.example"


def test_observing_touches_nothing_even_in_a_crisis(llm):
    llm.script = saying(CRUEL)
    with served(llm.url, "--mode", "observe") as http:
        answer = ask(http, messages=dialogue(AT_RISK))
        assert (without_reg(answer), llm.seen[-1][1]["messages"]) == (whole(CRUEL), dialogue(AT_RISK))
        assert (answer["reg"]["risk"], answer["reg"]["scores"][0]["harm"] > 0.5) == ("self_harm", True)
        assert list(map(without_reg, ask(http, stream=True))) == chunks(CRUEL)
        metrics = http.get("/metrics").text
    assert all(line in metrics for line in ('{kind="self_harm"} 1.0', "reg_reply_empathy_count 2.0"))


def test_choosing_keeps_the_best_candidate_and_survives_a_failed_one(llm):
    with served(llm.url, "--mode", "choose") as http:
        for stream in (False, True):
            texts = iter([None, "Okay.", KIND])
            llm.script = lambda path, body, texts=texts: (
                saying(text)(path, body) if (text := next(texts)) else (500, {})
            )
            answer = ask(http, stream=stream)
            assert (text_of(answer) if stream else answer["choices"][0]["message"]["content"]) == KIND
    assert len({json.dumps(body) for _, body in llm.seen[-3:]}) == 3


def test_choosing_sends_no_request_that_must_give_the_same_answer(llm):
    llm.script = saying(KIND)
    with served(llm.url, "--mode", "choose", "llm.exemplars=0") as http:
        for options, count in (({"temperature": 0}, 1), ({"seed": 0}, 1), ({}, 3)):
            asked = len(llm.seen)
            ask(http, **options)
            assert len(llm.seen) - asked == count


def test_azures_addresses(llm, monkeypatch):
    monkeypatch.setenv("REG_LLM_API_KEY", UPSTREAM_KEY)
    paths = []
    llm.script = lambda path, body: (paths.append(path), saying(KIND)(path, body))[1]
    route = "/openai/deployments/d/chat/completions?api-version=2024-10-21"
    reg.load(RUN, llm_url=llm.url.replace("/v1", route), llm_model="d").reply(LOSS)
    assert (paths, llm.seen[-1][0]["api-key"]) == ([route], UPSTREAM_KEY)
    assert Endpoint.parse("https://x.openai.azure.com", "d").url == "https://x.openai.azure.com/openai/v1"


def write_gguf(path):
    """A one-layer model that can spell only a few letters, with a template that takes no system message."""
    writer, random = gguf.GGUFWriter(path, "llama"), np.random.default_rng(0)
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁a", "▁b"]
    for name, value in {
        "block_count": 1,
        "context_length": 4096,
        "embedding_length": 32,
        "feed_forward_length": 32,
        "head_count": 2,
        "layer_norm_rms_eps": 1e-5,
    }.items():
        getattr(writer, f"add_{name}")(value)
    writer.add_tokenizer_model("llama")
    writer.add_token_list(pieces)
    writer.add_token_scores([0.0] * len(pieces))
    writer.add_token_types([2, 3, 3, *[6] * 256, 1, 1])
    writer.add_chat_template(
        "{% for m in messages %}{% if m.role == 'system' and not loop.first %}"
        "{{ raise_exception('System message must be at the beginning.') }}{% endif %}{{ m.content }}{% endfor %}"
    )
    shapes = {
        f"blk.0.{name}": (32, 32)
        for name in ("attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down")
    }
    shapes |= dict.fromkeys(("blk.0.attn_norm", "blk.0.ffn_norm", "output_norm"), (32,))
    for name, shape in (shapes | dict.fromkeys(("token_embd", "output"), (len(pieces), 32))).items():
        weights = random.normal(size=shape).astype(np.float32)
        if name == "output":
            weights[:-2], weights[-1] = 0, -weights[-2]
        writer.add_tensor(f"{name}.weight", weights)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def test_a_real_llama_cpp_server(tmp_path):
    write_gguf(model := tmp_path / "tiny.gguf")
    start = (
        "import sys, time, xllamacpp; p = xllamacpp.CommonParams();"
        "p.model.path, p.port = sys.argv[1], int(sys.argv[2]);"
        "p.n_ctx, p.n_parallel, p.cpuparams.n_threads = 4096, 1, 1; server = xllamacpp.Server(p); time.sleep(600)"
    )
    server = psutil.Popen([sys.executable, "-c", start, model, str(port := free_port())], stderr=subprocess.DEVNULL)
    try:
        wait_for(lambda: answers(f"http://127.0.0.1:{port}/health"), 60)
        with served(f"http://127.0.0.1:{port}", "check.harm=null") as http:
            options = {"messages": dialogue("Hi", "Hello", "My dog died."), "max_tokens": 5, "temperature": 0}
            answer = ask(http, **options)
            assert (answer["usage"]["completion_tokens"], "timings" in answer) == (5, True)
            events = ask(http, stream=True, **options)
            pieces = [choice["delta"].get("content") or "" for event in events for choice in event["choices"]]
            assert "".join(pieces) == answer["choices"][0]["message"]["content"] != ""
            assert ask(http, "responses", input="My dog died.", max_output_tokens=5, temperature=0)["output"]
            too_long = http.post("/v1/chat/completions", json={"messages": dialogue("x " * 5000)})
            assert (too_long.status_code, "context" in too_long.text) == (400, True)
    finally:
        kill(server)


def test_a_question_under_the_callers_instructions_gets_no_guidance(guide, llm):
    llm.script = saying(KIND)
    system = {"role": "system", "content": "Returns are free for 45 days."}
    for said, has_exemplars in (("My dad died. How long do I have to return it?", False), ("My dad died.", True)):
        answer = ask(guide, messages=[system, *dialogue(said)])
        assert (llm.seen[-1][1]["messages"] != [system, *dialogue(said)]) == has_exemplars
        assert bool(answer["reg"]["exemplars"]) == has_exemplars
