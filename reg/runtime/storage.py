"""Files and folders on any file system that pyarrow supports. Files are written atomically."""

import json
import os
import re
import shutil
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import Any, Self

import pyarrow as pa
import pyarrow.parquet as pq
from pyarrow import fs

from reg.errors import InputError

PathLike = str | os.PathLike[str]
_MAX_STORE_COPY_BYTES = 5 * 10**9
"""S3 refuses to copy a larger object in one request."""


@dataclass(frozen=True)
class Location:
    """The path of a file or folder, together with its file system."""

    filesystem: fs.FileSystem = field(hash=False)
    path: str

    @classmethod
    def of(cls, where: PathLike) -> Self:
        """Parse a path or URI. Local paths become absolute, since workers have another working directory."""
        where = os.fspath(where)
        if "://" not in where:
            return cls(fs.LocalFileSystem(), Path(where).expanduser().resolve().as_posix())
        try:
            return cls(*fs.FileSystem.from_uri(where))
        except (pa.ArrowException, OSError) as error:
            raise InputError(f"{where}: cannot open this URI ({error})") from None

    def __truediv__(self, name: str) -> Self:
        return type(self)(self.filesystem, f"{self.path.rstrip('/')}/{name}")

    def __str__(self) -> str:
        return self.path

    @property
    def name(self) -> str:
        return PurePosixPath(self.path).name

    @property
    def parent(self) -> Self:
        return type(self)(self.filesystem, str(PurePosixPath(self.path).parent))

    @property
    def is_local(self) -> bool:
        return isinstance(self.filesystem, fs.LocalFileSystem)

    @property
    def is_in_object_store(self) -> bool:
        return self.filesystem.type_name in ("s3", "gcs")

    def make_folder(self) -> None:
        """An object store needs no folders. Each would be a marker that is written anew, faster than R2 allows."""
        if not self.is_in_object_store:
            self.filesystem.create_dir(self.path)

    def exists(self) -> bool:
        return bool(self.filesystem.get_file_info(self.path).type != fs.FileType.NotFound)

    def is_folder(self) -> bool:
        return bool(self.filesystem.get_file_info(self.path).type == fs.FileType.Directory)

    def size(self) -> int | None:
        """Return the size in bytes, or None unless this is a file."""
        return self.filesystem.get_file_info(self.path).size

    def modified(self) -> float | None:
        """Return the modification time in seconds, by the store's clock, or None if there is no such file."""
        nanoseconds = self.filesystem.get_file_info(self.path).mtime_ns
        return nanoseconds and nanoseconds / 1e9

    def children(self, hidden: bool = False) -> list[Self]:
        """Return the folder's entries, sorted by name."""
        entries = self.filesystem.get_file_info(fs.FileSelector(self.path, allow_not_found=True))
        names = sorted(entry.base_name for entry in entries)
        return [self / name for name in names if hidden or not name.startswith(".")]

    def files(self) -> list[Self]:
        """Return every file in this folder and below it, except hidden ones."""
        return [file for child in self.children() for file in (child.files() if child.is_folder() else [child])]

    def delete(self) -> None:
        with suppress(FileNotFoundError):
            if self.is_folder():
                self.filesystem.delete_dir(self.path)
            else:
                self.filesystem.delete_file(self.path)

    def can_be_renamed(self) -> bool:
        """Return whether this folder is local, and is neither a mount point nor the working directory.

        Object stores cannot rename a folder.
        """
        return self.is_local and not Path(self.path).is_mount() and Path(self.path) != Path.cwd()

    def move_to(self, target: Self) -> None:
        self.filesystem.move(self.path, target.path)

    def copy_to(self, target: Self, without: tuple[str, ...] = ()) -> None:
        """Copy this folder's contents into `target`, except files whose names end with a suffix in `without`."""
        target.make_folder()
        for child in self.children():
            if child.is_folder():
                child.copy_to(target / child.name, without)
            elif not child.name.endswith(without):
                child.copy_file_to(target / child.name)

    def copy_file_to(self, target: Self) -> None:
        if self.is_in_object_store and (self.size() or 0) > _MAX_STORE_COPY_BYTES:
            with self.open() as source, target.create() as stream:
                shutil.copyfileobj(source, stream, 2**24)
        else:
            filesystems = {"source_filesystem": self.filesystem, "destination_filesystem": target.filesystem}
            fs.copy_files(self.path, target.path, **filesystems)

    def open(self) -> pa.NativeFile:
        return self.filesystem.open_input_file(self.path)

    @contextmanager
    def create(self) -> Iterator[pa.NativeFile]:
        """Yield a stream whose bytes replace this file only if the block ends without an error."""
        if self.is_in_object_store:
            # An upload appears only when it is complete, but pyarrow completes one that an error has cut short.
            with tempfile.TemporaryDirectory() as scratch:
                with (local := self.of(scratch) / "draft").create() as stream:
                    yield stream
                local.copy_file_to(self)
            return
        self.parent.make_folder()
        draft = self.parent / f".{self.name}.{uuid.uuid4().hex[:8]}"
        try:
            with self.filesystem.open_output_stream(draft.path, compression=None) as stream:
                yield stream
            draft.move_to(self)
        finally:
            draft.delete()

    def delete_partial_writes(self) -> None:
        """Delete the temporary files that a killed process left behind while creating this file."""
        for file in self.parent.children(hidden=True):
            if re.fullmatch(rf"\.{re.escape(self.name)}\.[0-9a-f]{{8}}", file.name):
                file.delete()

    def read_bytes(self) -> bytes:
        with self.open() as stream:
            return bytes(stream.read())

    def write_bytes(self, data: bytes) -> None:
        with self.create() as stream:
            stream.write(data)

    def read_json(self) -> Any:
        return json.loads(self.read_bytes())

    def write_json(self, value: Any) -> None:
        self.write_bytes(json.dumps(value, indent=1).encode())

    def read_table(self, **options: Any) -> pa.Table:
        return pq.read_table(self.path, filesystem=self.filesystem, partitioning=None, **options)

    def read_schema(self) -> pa.Schema:
        with self.open() as stream:
            return pq.read_schema(stream)

    def write_table(self, table: pa.Table, **options: Any) -> None:
        with self.create() as stream:
            pq.write_table(table, stream, **options)

    @contextmanager
    def downloaded(self, without: tuple[str, ...] = ()) -> Iterator[Path]:
        """Yield a local path to this folder, downloading it if it is remote, for libraries that need local files."""
        if self.is_local:
            yield Path(self.path)
            return
        with tempfile.TemporaryDirectory() as scratch:
            self.copy_to(self.of(scratch), without)
            yield Path(scratch)

    @contextmanager
    def uploaded(self) -> Iterator[Path]:
        """Yield a local folder whose contents are at this location once the block ends. The upload is not atomic."""
        if self.is_local:
            self.make_folder()
            yield Path(self.path)
            return
        with tempfile.TemporaryDirectory() as scratch:
            yield Path(scratch)
            self.of(scratch).copy_to(self)
