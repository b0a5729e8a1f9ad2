"""llama.cpp on a tiny Granite, against torch on the same rounded weights."""

import gguf
import psutil
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import dialogue

from reg.config.replying import Decoding
from reg.config.training import Prompt
from reg.errors import InputError
from reg.generation.chat_prompt import ChatPrompts, steady_length
from reg.generation.engines.gguf_file import convert_to_gguf, stored_type
from reg.generation.engines.llama_engine import LlamaEngine
from reg.generation.engines.torch_engine import TorchEngine
from reg.generation.generator import Generator
from reg.runtime.storage import Location

pytestmark = pytest.mark.xdist_group("ready")
GREEDY = Decoding(min_tokens=0, max_tokens=12, no_repeat_tokens=0)


@pytest.fixture(scope="module")
def both(tiny, tmp_path_factory):
    """The engine, torch's engine, and prompts of unequal length."""
    folder = tmp_path_factory.mktemp("gguf")
    generator = Generator.pretrained("g1.model", str(tiny / "granite"), 0)
    for name, weight in generator.model.named_parameters():
        kind = stored_type(name, weight)
        weight.data = torch.tensor(gguf.dequantize(gguf.quantize(weight.detach().float().numpy(), kind), kind))
    convert_to_gguf(tiny / "granite", Location.of(folder))
    prompts = ChatPrompts(generator.tokenizer, Prompt(levels=False))
    sources = [prompts.source(dialogue("I lost my job. " + "so sad " * n), [], []) for n in range(6)]
    return LlamaEngine(Location.of(folder), prompts), TorchEngine(generator, prompts), sources


def test_it_scores_as_torch_does(both):
    engine, reference, sources = both
    targets = [[10 + n, 50, 90, 7, 1] for n in range(6)]
    scores = engine.score(sources, targets)
    assert scores == pytest.approx(reference.score(sources, targets), abs=0.05)
    assert scores != pytest.approx(reference.score(sources[::-1], targets), abs=0.05)


def test_more_replies_than_slots_each_follow_their_own_prompt(both):
    engine, reference, sources = both
    short = GREEDY.model_copy(update={"max_tokens": 1})
    replies, expected = engine.generate(sources, short), reference.generate(sources, short)
    assert reference.score(sources, replies) == pytest.approx(reference.score(sources, expected), abs=0.1)


def test_it_ends_at_the_end_token_but_not_before_the_minimum(both):
    engine, _, sources = both
    all_but_two = [token for token in range(405) if token not in (1, 20)]
    sampled = GREEDY.model_copy(update={"temperature": 100, "top_p": 1, "min_tokens": 3, "max_tokens": 60})
    endings = []
    replies = engine.generate(sources * 5, sampled, lambda n, _, ended: ended and endings.append(n), all_but_two)
    assert (min(map(len, replies)), {token for reply in replies for token in reply}) == (3, {20})
    assert sorted(endings) == list(range(30))


def test_no_pair_of_tokens_comes_twice(both):
    engine, _, sources = both
    few = [token for token in range(405) if not 20 <= token < 40]
    for reply in engine.generate(sources, GREEDY.model_copy(update={"no_repeat_tokens": 2}), avoid=few):
        assert len({tuple(reply[n : n + 2]) for n in range(11)}) == len(reply) - 1 == 11


def test_greedy_candidates_start_differently(both):
    engine, _, sources = both
    proposed = engine.propose(sources[:2], GREEDY.model_copy(update={"candidates": 4, "min_tokens": 1}))
    assert [len({reply[0] for reply in replies}) for replies in proposed] == [4, 4]


def test_a_watcher_can_stop_a_reply_and_its_error_is_not_lost(both):
    engine, _, sources = both
    long = GREEDY.model_copy(update={"min_tokens": 12})
    assert list(map(len, engine.generate(sources[:2], long, lambda n, reply, _: not n and len(reply) == 2))) == [2, 12]
    with pytest.raises(ZeroDivisionError):
        engine.generate(sources[:1], long, lambda *_: 1 / 0)


def test_a_long_prompt_shortens_the_reply_and_a_longer_one_is_refused(both):
    engine, endless = both[0], GREEDY.model_copy(update={"min_tokens": 512, "max_tokens": 512})
    assert (engine.refusal([5] * 1920), len(engine.generate([[5] * 1920], endless)[0])) == (None, 127)
    assert isinstance(engine.refusal([5] * 1921), InputError)


def test_nobody_can_connect_to_it(both):
    address = both[0]._server.listening_address
    paths = [one.laddr for one in psutil.Process().net_connections("unix")]
    assert address.removeprefix("unix://") in paths
    assert not Location.of(address.removeprefix("unix://")).parent.exists()


@given(st.integers(1, 300), st.integers(0, 300))
def test_a_chat_shows_over_a_third_of_the_messages_that_fit(fitting, older):
    most = min(fitting, 64)
    assert (most - 1) / 3 < steady_length(fitting + older, fitting) <= most
    assert steady_length(most, most) == most
