"""The routes that change the index. The guard lets only the admin key reach them."""

import asyncio
from collections.abc import Callable
from typing import Any, TypeVar

from fastapi import APIRouter
from pydantic import BaseModel, ConfigDict, Field

from reg.config.reading import Options
from reg.corpus.inputs import in_memory
from reg.errors import InputError, JobError
from reg.retrieval import editing
from reg.retrieval.filters import parse_where
from reg.run.run import Run
from reg.serving.refusals import Refusal
from reg.serving.settings import Settings

T = TypeVar("T")


class Addition(BaseModel):
    model_config = ConfigDict(extra="forbid")

    rows: list[dict[str, Any]] = Field(min_length=1, description="Conversations, messages or pairs, as in a file.")
    keep: list[str] = Field([], description="Their fields to keep and filter by, besides those kept already.")
    all: bool = Field(False, description="Also add the pairs that the scorer rates poorly.")


class Removal(BaseModel):
    model_config = ConfigDict(extra="forbid", coerce_numbers_to_str=True)

    ids: list[str] = []
    where: dict[str, Any] = {}


def index_routes(settings: Settings) -> APIRouter:
    routes = APIRouter(prefix="/index")

    async def edited(edit: Callable[[Run], T]) -> T:
        try:
            return await asyncio.to_thread(lambda: edit(Run.open(settings.run.folder)))
        except (InputError, JobError) as error:
            raise Refusal(400 if isinstance(error, InputError) else 503, str(error)) from None

    @routes.post("/add")
    async def add(body: Addition) -> dict[str, int]:
        """Add conversations, as `reg index add` does. Searches find them within seconds."""
        return await edited(lambda run: editing.add(run, [in_memory(body.rows)], Options(), body.keep, body.all))

    @routes.post("/remove")
    async def remove(body: Removal) -> dict[str, int]:
        """Delete the conversations that have these `ids` and match `where`, and keep them out."""
        removal = await edited(lambda run: editing.remove(run, body.ids, parse_where(body.where)))
        return {"removed": len(removal.copies.union(*removal.matches.values())), "version": removal.version}

    return routes
