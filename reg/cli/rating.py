"""The commands that write sheets for blind rating, and read filled ones."""

from argparse import Namespace

from reg.config.loading import parse_overrides, validated
from reg.config.replying import Llm
from reg.config.schema import Config
from reg.corpus import rating_sheet
from reg.errors import InputError
from reg.evaluation.rating import llm_rater, marks, preference
from reg.generation.writers.endpoint import Endpoint
from reg.runtime.storage import Location
from reg.tagging.llm_scorer import LlmScorer


def compare(args: Namespace) -> None:
    overrides = parse_overrides(args.overrides)
    if other := next((key for key in overrides if not key.startswith("llm.")), None):
        raise InputError(f"{other}: `reg compare` takes only llm keys, such as llm.concurrency=4")
    out, llm = _sheet_and_rater(args)
    items = rating_sheet.items_of(args.first, args.second)[: args.limit]
    if out and not llm:
        rating_sheet.write_sheet(items, out)
        print(f"Wrote {len(items):,} items to {args.out}. Give each rater a copy.\n{rating_sheet.INSTRUCTIONS}")
        return
    if out and llm:
        choices = llm_rater.rate(items, llm, validated(Config, overrides).llm)
        rating_sheet.write_sheet(items, out, choices, f"{rating_sheet.MODEL_LABELLED}: {llm.model}")
    ratings = rating_sheet.read_sheets(args.sheets or [args.out], items)
    print(f"{args.first} against {args.second}, with 95% intervals\n\n{preference.summary(ratings)}")


def rate(args: Namespace) -> None:
    out, llm = _sheet_and_rater(args)
    items = marks.items_of(args.inputs, args.limit)
    if out and not llm:
        marks.write_sheet(items, out)
        print(f"Wrote {len(items):,} replies to {args.out}. Give each rater a copy.\n{marks.INSTRUCTIONS}")
        return
    if out and llm:
        scorer = LlmScorer(llm, Llm(concurrency=8, timeout_seconds=900))
        rows = scorer.score([item.dialogue for item in items], [item.reply for item in items])
        rater = f"{rating_sheet.MODEL_LABELLED}: {llm.model}"
        marks.write_sheet(items, out, [row.get("empathy") for row in rows], rater)
    print(marks.summary(args.sheets or [args.out], items, args.inputs))


def _sheet_and_rater(args: Namespace) -> tuple[Location | None, Endpoint | None]:
    llm = Endpoint.parse(args.llm_url, args.llm_model)
    if args.sheets:
        if llm or args.limit:
            raise InputError("--limit and --llm-url go with --out, not with --sheets")
        return None, None
    if (out := Location.of(args.out)).exists() or not out.name.lower().endswith(".csv"):
        raise InputError(f"{args.out}: --out must name a new .csv file, so that no ratings are lost")
    return out, llm
