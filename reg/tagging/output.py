"""Where `reg tag` and `reg score` write: one file or a folder of parts, which appears whole or not at all."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import pyarrow as pa

from reg.corpus import tagged
from reg.corpus.inputs import REJECTS, UNANSWERED, UNFINISHED
from reg.corpus.tagged import first_json_keys
from reg.errors import InputError
from reg.runtime.lease import Lease, leased
from reg.runtime.parts import part
from reg.runtime.storage import Location
from reg.tagging import unanswered

_OUTPUT_FILE_NAME = re.compile(rf"part-\d{{5,}}\.parquet|{re.escape(UNFINISHED)}")


class Output:
    """The output's location (`place`), the files beside it, and the job's work folder."""

    def __init__(self, out: str) -> None:
        self.place = Location.of(out)
        self.one_file = self.place.name.lower().endswith(tagged.SUFFIXES)
        self.rejects = self.beside(REJECTS)
        self.unanswered = self.beside(UNANSWERED)
        self.report = self.beside(".report.html")
        # The work folder goes inside an output folder that cannot be renamed: a bucket has nothing beside it, and a
        # mount point's parent may be on another disk, or read-only.
        self.work = (
            self.place.parent / f".{self.place.name}.work"
            if self.one_file or self.place.can_be_renamed()
            else self.place / ".work"
        )

    def beside(self, suffix: str) -> Location:
        return self.place.parent / f"{self.place.name}{suffix}"

    def check(self, overwrite: bool) -> None:
        """Raise `InputError` if the output is not a usable path, or would replace something that it must not."""
        target = self.place
        if not self.one_file and target.name.lower().endswith((".json", ".tsv", ".txt", ".xlsx", ".gz")):
            raise InputError(
                f"{target}: cannot write this format; give a folder, or a file ending in {', '.join(tagged.SUFFIXES)}"
            )
        if target.parent.path == ".":
            raise InputError(f"{target}: is a whole bucket; give a folder or a file in it")
        for file, keys in ((self.rejects, ("file", "row", "reason", "content")), (self.unanswered, unanswered.FIELDS)):
            if file.exists() and first_json_keys(file) != set(keys):
                raise InputError(f"{file}: exists, and `reg tag` or `reg score` did not write it; choose another --out")
        if not target.exists():
            return
        if target.is_folder() == self.one_file:
            raise InputError(
                f"{target}: exists, and is not a {'file' if self.one_file else 'folder'}; choose another --out"
            )
        if not self.one_file:
            names = [child.name for child in target.children(hidden=True) if child != self.work]
            if not all(map(_OUTPUT_FILE_NAME.fullmatch, names)):
                raise InputError(
                    f"{target}: holds files that `reg tag` or `reg score` did not write; choose another --out"
                )
            if not names or UNFINISHED in names:
                return
        if not all(map(tagged.is_tagged_file, [target] if self.one_file else target.children())):
            raise InputError(f"{target}: exists, and `reg tag` or `reg score` did not write it; choose another --out")
        if not overwrite:
            raise InputError(f"{target}: exists; add --overwrite to replace it, or choose another --out")

    def clear_leftovers(self, overwrite: bool) -> None:
        """Delete the work folder of a job that was killed after publishing. A rerun would stop before reaching it."""
        names = [] if self.one_file or not self.place.is_folder() else [file.name for file in self.place.children()]
        is_published = self.place.exists() if self.one_file else names and UNFINISHED not in names
        if is_published and not overwrite:
            with self.locked():  # leaving this block deletes the work folder
                pass

    @contextmanager
    def locked(self) -> Iterator[Lease]:
        """Lock the work folder for this job, and delete it when the job succeeds.

        After an `InputError`, an earlier job's work is kept, since a rerun with corrected input may reuse it.
        """
        is_new = not self.work.exists()
        try:
            with leased(self.work) as lease:
                for file in (self.place, self.rejects, self.unanswered, self.report):
                    file.delete_partial_writes()
                yield lease
        except InputError:
            if is_new or not self.work.children(hidden=True):
                self.work.delete()
            raise
        self.work.delete()

    def publish(self, parts: Sequence[Location], schema: pa.Schema) -> None:
        """Write the parts to the output. A folder that cannot be renamed is marked as unfinished meanwhile."""
        if self.one_file:
            tagged.write((file.read_table() for file in parts), schema, self.place)
        elif self.place.can_be_renamed():
            new = self.work / "new"
            old = self.work / "old"
            new.delete()
            _copy(parts, schema, new)
            if self.place.exists():
                old.delete()
                self.place.move_to(old)
            new.move_to(self.place)
        else:
            (self.place / UNFINISHED).write_bytes(b"REG has not finished writing this folder.\n")
            for file in self.place.children():
                if file.name != UNFINISHED:
                    file.delete()
            _copy(parts, schema, self.place)
            (self.place / UNFINISHED).delete()


def _copy(parts: Sequence[Location], schema: pa.Schema, folder: Location) -> None:
    folder.make_folder()
    if not parts:
        part(folder, 0).write_table(schema.empty_table())
    for number, file in enumerate(parts):
        file.copy_file_to(part(folder, number))
