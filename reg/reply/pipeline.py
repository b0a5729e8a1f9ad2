"""The one reply pipeline: screen, plan, retrieve, search, write, check and choose.

Python, the commands, evaluation and the server all submit turns to it.
"""

from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import TypeVar

from reg.attributes.scorer import shared_scorer
from reg.config.replying import ReplyConfig
from reg.generation.draft import Draft
from reg.generation.tasks import Completion, Writer, WritingTask
from reg.generation.writers.endpoint import Endpoint
from reg.generation.writers.llm import LlmWriter
from reg.generation.writers.local import LocalWriter
from reg.reply.canned import answer_canned
from reg.reply.checking import check_reply, whole_sentences
from reg.reply.choosing import Chooser
from reg.reply.drafting import Drafter
from reg.reply.grounding import Grounder
from reg.reply.harm import ReplyCheck, SentenceGate
from reg.reply.needs import has_confided, need_empathy
from reg.reply.quoting import before_quotes, only_listens, quoted
from reg.reply.screening import answer_crisis
from reg.reply.trimming import trimmed
from reg.reply.turn import Output, ReplyRequest, Turn, before_stop
from reg.retrieval.encoder import Encoder
from reg.retrieval.index import Finder, Index
from reg.run.layout import Layout
from reg.run.run import Run
from reg.runtime.gpus import best_device
from reg.runtime.storage import Location
from reg.runtime.workers import thread_limit
from reg.safety.screen import Screen
from reg.search.places import SearchSource

T = TypeVar("T")
BATCH = 256
_QUOTE_TOKENS = 200


@dataclass(frozen=True)
class Answer:
    draft: Draft
    completions: list[Completion]
    """One for each of the request's sampling parameters."""

    @property
    def texts(self) -> list[str]:
        return [completion.text for completion in self.completions]


class ReplyPipeline:
    """One thread runs the models, on as many turns at once as are waiting. Searches and LLMs run beside it."""

    def __init__(
        self,
        run: Run,
        config: ReplyConfig | None = None,
        llm: Endpoint | None = None,
        search: SearchSource | None = None,
        *,
        device: str | None = None,
        shards: Finder | None = None,
        batch_size: int = BATCH,
        in_bulk: bool = False,
        models: Layout[Location] | None = None,
    ) -> None:
        """`shards` stands in for the index, which is then never loaded, and `models` for the run's generator.

        `in_bulk` favours throughput over latency.
        """
        self._models = models or run.layout
        self.run = run
        self.config = config or run.reply_config()
        self.search = search
        self.device = device or best_device()
        self._batch_size = batch_size
        self._in_bulk = in_bulk
        self._int8 = self.device == "cpu" and self.config.decoding.engine == "ctranslate2"
        index = shards or self.index

        self._llm = LlmWriter(llm, self.config) if llm else None
        self.generator = self._own_generator if run.has_generator and not llm else None
        """The run's own generator, if it is the writer."""
        self.writer: Writer | None = self._llm or self.generator
        self._may_leak = self.generator is not None and run.needs_redaction
        self._writing = self.config.llm if llm else self.config.decoding

        encoder = Encoder.load(run.layout.retriever, self._int8).to(self.device)
        neighbours = self.config.rerank.exemplars if self._writing.candidates > 1 else 0
        exemplars = self.config.llm.exemplars * self.config.llm.candidates if llm else run.config.prompt.exemplars
        min_similarity = None if llm else run.config.prompt.min_similarity
        self.drafter = Drafter(self.run, self.config, encoder, index, exemplars, neighbours, min_similarity)
        self._scorer = shared_scorer()
        self.chooser = Chooser(run, self.config.rerank, encoder, self.generator, self._scorer)
        self._thread = ThreadPoolExecutor(1)
        self._waiting: deque[Turn] = deque()
        self._searched: deque[tuple[Turn, Future[Draft]]] = deque()
        self.check(ReplyRequest([], search=search))

    @cached_property
    def index(self) -> Index:
        self.run, index = Index.load(self.run)
        return index

    @cached_property
    def screen(self) -> Screen:
        return Screen(threads=thread_limit())

    @cached_property
    def _own_generator(self) -> LocalWriter:
        return LocalWriter(self.run, self.config, self.device, self._in_bulk, self._models)

    @cached_property
    def _grounder(self) -> Grounder:
        """A generator that has learnt to write queries does so even for an LLM, which saves a round trip."""
        self.run.check_can_search(self._llm is not None)
        encoder = Encoder.load(self.run.layout.topic_encoder, self._int8).to(self.device)
        query_writer: LocalWriter | LlmWriter | None = None
        if self.config.search.query == "written":
            query_writer = self._own_generator if self.run.was_tuned("search") else self._llm
        passages = (self.config.llm if self._llm else self.config.search).passages
        return Grounder(self.config, encoder, query_writer, passages)

    def check(self, request: ReplyRequest) -> None:
        """Refuse an emotion or a search that this run cannot do, and documents that cannot be read."""
        self.run.check_can_steer(request.steering, self._llm is not None)
        if request.search:
            self._grounder.provider(request.search)

    def answer(self, requests: Sequence[ReplyRequest]) -> list[Answer]:
        """Submit the requests, and wait for all of them."""
        turns = [Turn(request) for request in requests]
        try:
            self.submit(turns)
            return [Answer(turn.draft.result(), [output.future.result() for output in turn.outputs]) for turn in turns]
        finally:
            for turn in turns:
                turn.cancel()  # after one failure or an interrupt, the rest need not be written

    def submit(self, turns: Sequence[Turn]) -> None:
        """Return at once. The futures of each turn will get their results, or an exception."""
        self._waiting.extend(turns)
        for _ in range(0, len(turns), self._batch_size):
            self._thread.submit(self._next_batch)

    def _next_batch(self) -> None:
        turns = [turn for turn in _take(self._waiting, self._batch_size) if not turn.draft.done()]
        _each_alone_on_failure(self._prepare, turns)
        self._write_searched()

    def _prepare(self, turns: list[Turn]) -> None:
        """Screen, plan and retrieve, and start the searches."""
        if unscreened := [turn for turn in turns if turn.request.verdict is None]:
            verdicts = self.screen([turn.request.dialogue for turn in unscreened])
            for turn, verdict in zip(unscreened, verdicts, strict=True):
                turn.request = replace(turn.request, verdict=verdict)
        if not (turns := [turn for turn in turns if not answer_crisis(turn, self.config.crisis)]):
            return
        for turn in turns:
            self.check(turn.request)
        if not (turns := [turn for turn in turns if not answer_canned(turn, self._writing.courtesies)]):
            return
        drafts = self.drafter([turn.request for turn in turns])
        needs = [True] * len(drafts)
        if self._llm:
            needs = need_empathy(self._scorer, [draft.dialogue for draft in drafts])
        elif self.run.config.prompt.plain_instruction:
            needs = [bool(draft.requested) or has_confided(self._scorer, draft.dialogue) for draft in drafts]
        drafts = [replace(draft, needs_empathy=need) for draft, need in zip(drafts, needs, strict=True)]

        places = [self._place_to_search(turn) for turn in turns]
        searches = self._grounder.start(drafts, places) if any(places) else [None] * len(turns)
        for turn, draft, search in zip(turns, drafts, searches, strict=True):
            if search:
                search.add_done_callback(partial(self._after_search, turn))
            else:
                (ready := Future[Draft]()).set_result(draft)
                self._searched.append((turn, ready))

    def _place_to_search(self, turn: Turn) -> SearchSource | None:
        needs_writing = turn.outputs or turn.request.is_forwarded
        return (turn.request.search or self.search) if needs_writing else None

    def _after_search(self, turn: Turn, search: Future[Draft]) -> None:
        self._searched.append((turn, search))
        self._thread.submit(self._write_searched)

    def _write_searched(self) -> None:
        """Write for every turn whose draft is complete, so that a slow search holds up no other turn."""
        tasks = []
        for turn, search in _take(self._searched, len(self._searched)):
            if error := search.exception():
                turn.fail(error)
                continue
            turn.set_draft(draft := search.result())
            tasks += [self._task(draft, output) for output in turn.outputs if not output.future.done()]
        try:
            if tasks:
                assert self.writer
                self.writer.start(tasks)
        except Exception as error:
            for task in tasks:
                task.fail(error)

    def _task(self, draft: Draft, output: Output) -> WritingTask:
        # From a passage, another opening would more likely bend the fact.
        for_levels = self.config.decoding.requested_candidates if self.generator and draft.requested_levels else 1
        candidates = max(self._writing.candidates, for_levels) if output.params.rerank and not draft.sources else 1
        # The start of a phone number looks harmless, so a writer that may leak one is not streamed.
        is_streamed = bool(candidates == 1 and output.on_piece and not (self._may_leak or self._quotes(draft, output)))
        is_watched = is_streamed or (candidates == 1 and output.params.stop)
        check = ReplyCheck(self._scorer, self.config, draft, " ".join(output.params.instructions))
        gate = SentenceGate(check) if check.is_on else None

        def on_text(text: str) -> bool:
            return output.update(self._checked(text, draft, check, is_whole=False), is_streamed, gate)

        task = WritingTask(draft, output.params, candidates, on_text if is_watched else None)
        choose = partial(self._check_and_choose, task, output, check)
        # An LLM's candidates arrive on its event loop, which must not wait while all are checked and ranked.
        task.future.add_done_callback(partial(self._thread.submit, choose) if self._llm else choose)
        output.future.add_done_callback(lambda _: task.future.cancel())
        return task

    def _check_and_choose(
        self, task: WritingTask, output: Output, check: ReplyCheck, written: Future[list[Completion]]
    ) -> None:
        count = self._quotes(task.draft, output)

        def replacement_of(candidate: Completion) -> str | None:
            text = before_stop(candidate.text, task.params.stop)[0]
            return check.replacement(before_quotes(text) if count else text)

        if written.cancelled():
            return
        try:
            candidates = [replace(one, text=self._checked(one.text, task.draft, check)) for one in written.result()]
            if count and not only_listens(candidates[0].text, task.draft.dialogue[-1]["content"]):
                texts = (quoted(one.text, task.draft.sources, count) for one in candidates)
                candidates = [
                    replace(one, text=text, finish_reason="stop") for one, text in zip(candidates, texts, strict=True)
                ]
            best = self.chooser.choose(task.draft, task.params, candidates)
            # The best nearly always passes, so the others are checked only if it does not.
            replacement = replacement_of(best)
            if replacement and (others := [other for other in candidates if not replacement_of(other)]):
                best = self.chooser.choose(task.draft, task.params, others)
                replacement = replacement_of(best)  # choosing may have dropped a sentence
            if replacement:
                output.withhold(best, replacement)
            else:
                output.finish(best if self._llm or task.params.max_tokens else whole_sentences(best))
        except Exception as error:
            output.fail(error)

    def _quotes(self, draft: Draft, output: Output) -> int:
        has_room = (output.params.max_tokens or _QUOTE_TOKENS) >= _QUOTE_TOKENS
        has_searched = draft.sources or draft.found_nothing
        return self.config.search.quotes if self.generator and has_searched and has_room else 0

    def _checked(self, text: str, draft: Draft, check: ReplyCheck, is_whole: bool = True) -> str:
        text = check_reply(text, draft, self._may_leak).lstrip()
        # Without the check, a stream goes word by word, and a sentence cannot be taken back.
        if self.generator and check.is_on and not draft.sources:
            text = trimmed(text, draft, is_whole)
        return f"{draft.notice} {text}".lstrip()


def _take(queue: deque[T], most: int) -> list[T]:
    return [queue.popleft() for _ in range(min(len(queue), most))]


def _each_alone_on_failure(step: Callable[[list[Turn]], None], turns: list[Turn]) -> None:
    """If a batch fails, try its turns one by one, so that only the one at fault fails."""
    try:
        step(turns)
    except Exception as error:
        if len(turns) == 1:
            return turns[0].fail(error)
        for turn in turns:
            if not turn.draft.done():
                _each_alone_on_failure(step, [turn])
