"""One request's way through the proxy, in each of its modes.

observe  screen -> LLM -> score
guide    screen -> plan, retrieve, search -> LLM with guidance -> check and score
choose   the same, with several candidates, of which the scorer keeps one
"""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import dataclass, field, replace
from typing import Any

from reg.generation.draft import Draft
from reg.generation.guidance import asks_the_caller, candidate_guidances
from reg.generation.writers.content import escape_control_tokens
from reg.generation.writers.endpoint import MALFORMED, Json, malformed_answer
from reg.reply.harm import ReplyCheck
from reg.reply.turn import ReplyRequest
from reg.serving.proxy.relay import Relay
from reg.serving.proxy.upstream import Upstream
from reg.serving.proxy.wire import Wire
from reg.serving.service import Service

CHOSEN_AMONG = 3
"""The candidates in the choose mode, unless `llm.candidates` asks for several."""
_RELEVANCE_WEIGHT = 2
_UNSEEN_DIALOGUE = [{"role": "user", "content": "Go on."}]


@dataclass
class Forwarding:
    service: Service
    upstream: Upstream
    wire_class: type[Wire]
    body: Json
    """The caller's request, less REG's own fields."""
    request: ReplyRequest
    is_prose: bool
    has_instructions: bool
    _draft: Draft = field(init=False)

    @property
    def _is_checked(self) -> bool:
        return self.is_prose and self.service.settings.config.serve.mode != "observe"

    @property
    def _is_guided(self) -> bool:
        """A request may hold no more than a tool's result, where the server keeps the conversation."""
        return self._is_checked and bool(self.request.dialogue)

    @property
    def _may_repeat(self) -> bool:
        """Whether the request can be sent again with no effect, such as a tool's action or a longer stored chat."""
        tools = self.body.get("tools") if isinstance(self.body.get("tools"), list) else []
        runs_tools = any(not isinstance(tool, dict) or tool.get("type") != "function" for tool in tools or ())
        return not (runs_tools or self.body.get("conversation") or self.body.get("background"))

    async def messages(self) -> AsyncGenerator[Json, None]:
        """Yield the answer, or each event of a stream, with `reg` added to the first and the last."""
        guidances = await self._guidances()
        body = _with_plain_user_text(self.body) if self._is_guided else self.body
        try:
            if len(guidances) > 1:
                source = await self._best([self._collected(body, guidance) for guidance in guidances])
            else:
                source = self.upstream.send(self.wire_class(), body, guidances[0])
            async with (
                aclosing(source),
                aclosing((self._relayed if body.get("stream") else self._whole)(source)) as sent,
            ):
                async for message in sent:
                    yield message
        except MALFORMED:
            raise malformed_answer() from None

    async def _guidances(self) -> list[str]:
        """Return the guidance of each candidate, each with other exemplars. None is sent that must repeat another."""
        config = self.service.settings.config
        if not self._is_guided:
            risk = self.request.verdict.risk if self.request.verdict else None
            self._draft = Draft(self.request.dialogue or _UNSEEN_DIALOGUE, risk=risk)
            return [""]
        count = config.llm.candidates
        count = CHOSEN_AMONG if count == 1 and config.serve.mode == "choose" else count
        wanted = replace(self.request, params=(), exemplars=max(count * config.llm.exemplars, 1), is_forwarded=True)
        self._draft = draft = replace((await self.service.drafted(wanted)).draft, dialogue=self.request.dialogue)
        if asks_the_caller(draft, self.has_instructions):
            draft, count = replace(draft, exemplars=[]), 1
        if not draft.needs_empathy or draft.sources or self.body.get("n") not in (None, 1) or not self._may_repeat:
            count = 1
        self._draft = replace(draft, exemplars=draft.exemplars[: count * config.llm.exemplars])
        is_repeatable = self.body.get("temperature") == 0 or self.body.get("seed") is not None
        return candidate_guidances(draft, count, config.llm.exemplars, self.has_instructions, is_repeatable)

    async def _collected(self, body: Json, guidance: str) -> list[Json]:
        return [message async for message in self.upstream.send(self.wire_class(), body, guidance)]

    async def _best(self, requests: list[Any]) -> AsyncGenerator[Json, None]:
        """Wait for the candidates, and return the best one's messages. A call of a tool is not up for choosing."""
        results = await asyncio.gather(*requests, return_exceptions=True)
        if not (candidates := [result for result in results if not isinstance(result, BaseException)]):
            raise results[0]
        wire = self.wire_class()
        calls = [any(map(wire.calls_tool, messages)) for messages in candidates]
        best = candidates[0]
        if not calls[0]:
            candidates = [messages for messages, has_call in zip(candidates, calls, strict=True) if not has_call]
            texts = list(map(self._text_of, candidates))
            scores = await self.service.score([self.request.dialogue] * len(texts), texts)
            threshold = self.service.settings.config.check.harm or 1
            merits = [
                (bool(text) and score["harm"] < threshold, score["empathy"] + _RELEVANCE_WEIGHT * score["relevance"])
                for text, score in zip(texts, scores, strict=True)
            ]
            best = candidates[merits.index(max(merits))]
        return _replayed(best)

    def _text_of(self, messages: list[Json]) -> str:
        wire = self.wire_class()
        if not self.body.get("stream"):
            return wire.texts(messages[0], tidy=False)[0]
        return "".join(wire.pieces(event, tidy=False).get(0, "") for event in messages)

    def _check(self) -> ReplyCheck | None:
        if not self._is_checked:
            return None
        return ReplyCheck(self.service.scorer, self.service.settings.config, self._draft, str(self.body))

    async def _whole(self, source: AsyncGenerator[Json, None]) -> AsyncGenerator[Json, None]:
        answer, wire, check = await anext(source), self.wire_class(), self._check()
        texts = wire.texts(answer, tidy=self._is_checked)
        scores = await self._scores(list(texts.values()))
        for number, text in texts.items():
            replacement = check and text and await self.service.off_loop(check.replacement, text)
            self.service.metrics.withheld.inc(bool(replacement))
            if replacement or (text and self._draft.notice):
                wire.replace(answer, number, f"{self._draft.notice} {replacement or text}".strip(), bool(replacement))
        yield answer | self._reg(scores)

    async def _relayed(self, source: AsyncGenerator[Json, None]) -> AsyncGenerator[Json, None]:
        wire = self.wire_class()
        relay = Relay(wire, self._check(), self.service.off_loop, self._is_checked, self._draft.notice)
        added = self._reg([])
        ended = 0
        async for event in source:
            if "error" in event and "type" not in event:
                yield event
                return
            for released in await relay.take(event):
                if wire.is_last(released) and (ended := ended + len(wire.pauses(released))) >= len(relay.choices):
                    added = self._reg(await self._scores([relay.choices[n].text for n in sorted(relay.choices)]))
                yield released | added
                added = {}
        self.service.metrics.withheld.inc(sum(choice.replacement is not None for choice in relay.choices.values()))
        if ended < max(len(relay.choices), 1):
            raise malformed_answer()

    async def _scores(self, texts: list[str]) -> list[Json | None]:
        """Score what the LLM wrote for each choice, even if it is withheld. A choice with no prose has no scores."""
        prose = [text for text in texts if text.strip() and self.is_prose and self.request.dialogue]
        rows = iter(await self.service.score([self.request.dialogue] * len(prose), prose))
        scores = [next(rows) if text in prose else None for text in texts]
        for row in filter(None, scores):
            self.service.metrics.observe(row)
        return scores

    def _reg(self, scores: list[Json | None]) -> Json:
        explanation = self.service.explanation(self._draft, self.request.where).model_dump()
        return {"reg": explanation | {"crisis": False, "scores": scores}}


async def _replayed(messages: list[Json]) -> AsyncGenerator[Json, None]:
    for message in messages:
        yield message


def _with_plain_user_text(body: Json) -> Json:
    """Keep what a user typed from becoming the model's control tokens. Any other text stays as it is."""

    def plain(content: Any) -> Any:
        if isinstance(content, list):
            return list(map(plain, content))
        if isinstance(content, dict) and isinstance(content.get("text"), str):
            return content | {"text": plain(content["text"])}
        return escape_control_tokens(content) if isinstance(content, str) else content

    name = "messages" if "messages" in body else "input"
    if isinstance(body[name], str):
        return body | {name: plain(body[name])}
    is_users = [isinstance(item, dict) and item.get("role") == "user" and "content" in item for item in body[name]]
    items = zip(body[name], is_users, strict=True)
    return body | {name: [item | {"content": plain(item["content"])} if is_user else item for item, is_user in items]}
