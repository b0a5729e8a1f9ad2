"""`reg export`: a run's generator as a plain Hugging Face model, with a chat template and a model card."""

import json
import uuid
from pathlib import Path
from statistics import fmean

from tabulate import tabulate

from reg import samples
from reg.attributes.levels import ATTRIBUTES
from reg.attributes.scorer import LoadedScorer
from reg.attributes.scores import RUBRIC
from reg.config.training import Prompt
from reg.generation.generator import Generator, load_prompts
from reg.generation.orders import LEVEL_ORDERS, ORDERS_LEAD
from reg.reply.pipeline import ReplyPipeline
from reg.reply.turn import ReplyRequest
from reg.run.run import Run
from reg.runtime.pretrained import quiet_transformers
from reg.runtime.storage import Location

_COMMON = """\
{%- set requested = levels | default({}) %}{%- set guessed = planned | default({}) %}
{%- set shown = exemplars | default([]) %}{%- set spoken = messages | rejectattr("role", "eq", "system") | list %}
"""
_TOKENS = """\
{%- for name in reg.attributes %}
{%- if name in requested %}<{{ name }}={{ requested[name] }}>
{%- else %}<{{ name }}~{{ guessed.get(name, "mid") }}>{% endif %}
{%- endfor %}
{%- for name, value in (emotion | default({})).items() -%}
<{{ name }}~{{ "%.2f" % ((value * 20) | round / 20) }}>{% endfor %}
{%- for one in shown -%}
<exemplar>{% if reg.messages and one.context %}{{ one.context[-1].content }} -> {% endif %}{{ one.reply }}{% endfor %}
{%- for message in spoken %}<{{ message.role }}>{{ message.content }}{% endfor %}{{ eos_token }}"""
_SYSTEM_MESSAGE = """\
{%- set system = namespace(lines=[reg.instruction] if reg.instruction else [], phrases=[]) %}
{%- for label, given in [("Required", requested), ("Likely", guessed if reg.planned else {})] if not reg.orders %}
{%- set system.phrases = [] %}
{%- for name in reg.attributes if name in given and (label == "Required" or name not in requested) %}
{%- set system.phrases = system.phrases + [given[name] ~ " " ~ name.replace("_", " ")] %}
{%- endfor %}
{%- if system.phrases %}
{%- set system.lines = system.lines + [label ~ ": " ~ system.phrases | join(", ") ~ "."] %}{%- endif %}
{%- endfor %}
{%- for one in shown %}
{%- set said = 'another person said "' ~ one.context[-1].content ~ '" -> ' if reg.messages and one.context else "" %}
{%- set system.lines = system.lines + ["Example: " ~ said ~ one.reply] %}
{%- endfor %}
{%- set note = namespace(lines=[reg.lead]) %}
{%- for name in reg.attributes if reg.orders and name in requested %}
{%- set note.lines = note.lines + ["- " ~ name ~ "=" ~ requested[name] ~ ": " ~ reg.orders[name][requested[name]]] %}
{%- endfor %}
{%- set last = spoken[-1].content ~ ("\\n\\n(" ~ note.lines | join("\\n") ~ ")" if note.lines[1:] else "") %}
{%- set messages = [{"role": "system", "content": system.lines | join("\\n")}] + spoken[:-1] %}
{%- set messages = messages + [{"role": spoken[-1].role, "content": last}] %}
"""
_CARD = """\
---
library_name: transformers
tags: [empathy, conversational]
---
# A generator of empathetic replies, exported from REG

It started from `{start}`. It is only the writer: REG's crisis screen, retrieval, check for harm and choice among
candidates are not in it, and **it is not safe to put before people without them**.

```python
from transformers import {auto_class}, AutoTokenizer

tokenizer, model = AutoTokenizer.from_pretrained(FOLDER), {auto_class}.from_pretrained(FOLDER)
inputs = tokenizer.apply_chat_template(
    [{{"role": "user", "content": "I lost my job."}}],
    levels={{"exploration": "high"}},  # orders: low, mid or high for any of {attributes}
    planned={{"sentiment": "low"}},  # guesses for the others, as in REG's reply.attributes
    exemplars=[],  # REG's reply.exemplars, if reply.exemplars_read
    add_generation_prompt=True,
    return_tensors="pt",
)
print(tokenizer.decode(model.generate(**inputs)[0{cut}], skip_special_tokens=True))
```

That is REG's own reply with `decoding.candidates=1 decoding.engine=torch{no_repeats}`,
but for what a template cannot do. REG cuts the dialogue to its last {prompt.context_tokens} tokens,
and an exemplar's message and reply to {prompt.exemplar_message_tokens} and {prompt.exemplar_tokens}. It also
keeps text from spelling a control token, and may word its prompt otherwise for a plain question or a test of memory.

## Data and terms

{terms}

Personal details in its training text were {redacted}. The weights may remember that text.

## Scores

The means of REG's scorer over the run's replies to {count} sample messages. So few only show that it works;
`reg evaluate` and `reg rate` measure it on your own.

{scores}
{losses}"""


def export(run: Run, out: Location) -> None:
    """Write the model. A local folder appears whole, and in any other the card comes last."""
    card = _card(run, is_chat=run.has_chat_model)
    generator = Generator.load(run.layout.generator, "auto")
    prompts = load_prompts(run.layout.generator, run.config.prompt)
    own_template = generator.tokenizer.chat_template if generator.is_chat else None
    generator.tokenizer.chat_template = _chat_template(run.config.prompt, own_template)
    decoding = run.reply_config().decoding
    generator.model.generation_config.update(
        min_new_tokens=decoding.min_tokens,
        max_new_tokens=decoding.max_tokens,
        # For a chat model, transformers would also forbid the words of the prompt.
        no_repeat_ngram_size=0 if generator.is_chat else decoding.no_repeat_tokens,
        suppress_tokens=[*prompts.banned_tokens, *range(len(prompts.tokenizer), generator.model.config.vocab_size)],
    )
    draft = out.parent / f".{out.name}.{uuid.uuid4().hex[:8]}" if out.can_be_renamed() else out
    try:
        with draft.uploaded() as path, quiet_transformers():
            generator.save(Path(path))
        (draft / "README.md").write_bytes(card.encode())
        if draft != out:
            draft.move_to(out)
    finally:
        if draft != out:
            draft.delete()


def _chat_template(prompt: Prompt, own_template: str | None) -> str:
    """Return a template that builds what `reg.generation.prompt` does. A chat model's own template follows ours."""
    settings = {
        "attributes": ATTRIBUTES if prompt.levels else [],
        "instruction": prompt.instruction,
        "planned": prompt.planned_levels,
        "lead": ORDERS_LEAD,
        "orders": LEVEL_ORDERS if prompt.plain_words else {},
        "messages": bool(prompt.exemplar_message_tokens),
    }
    start = f"{{%- set reg = {json.dumps(settings)} %}}\n{_COMMON}"
    return start + (_SYSTEM_MESSAGE + own_template if own_template else _TOKENS)


def _card(run: Run, is_chat: bool) -> str:
    dialogues = [[{"role": "user", "content": message}] for message in samples.PROMPTS]
    answers = ReplyPipeline(run).answer([ReplyRequest(dialogue) for dialogue in dialogues])
    rows = LoadedScorer().score(dialogues, [answer.texts[0] for answer in answers])
    history = run.layout.history.read_json() if run.layout.history.exists() else {}
    last = {stage: records[-1].get("valid", {}) for stage, records in history.items() if records}
    losses = [
        f"{stage} {loss:.2f}"
        for stage, valid in last.items()
        if (loss := valid.get("cross_entropy", valid.get("loss")))
    ]
    return _CARD.format(
        start=run.config.joint.model or run.config.g1.model,
        auto_class="AutoModelForCausalLM" if is_chat else "AutoModelForSeq2SeqLM",
        attributes=", ".join(ATTRIBUTES),
        cut=', inputs["input_ids"].shape[1] :' * is_chat,
        no_repeats=" decoding.no_repeat_tokens=0" * is_chat,
        prompt=run.config.prompt,
        terms=tabulate(run.manifest.terms.items(), ["from", "terms"], "github"),
        redacted="replaced" if run.manifest.redaction else "not replaced",
        count=len(rows),
        scores=tabulate(
            [(name, fmean(row[name] for row in rows)) for name in RUBRIC], ["score", "mean"], "github", ".2f"
        ),
        losses=f"\nThe last validation loss of each stage: {', '.join(losses)}.\n" if losses else "",
    )
