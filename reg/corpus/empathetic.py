"""EmpatheticDialogues (Rashkin et al. 2019): a row for each message."""

import csv
import re
from collections import Counter, defaultdict
from collections.abc import Iterator

from reg.corpus.download import fetch
from reg.corpus.pairs import Message, Pair, pairs_of
from reg.errors import InputError, unknown

NAME = "empatheticdialogues"
TERMS = "In the layout of EmpatheticDialogues (Rashkin et al. 2019), which is under CC BY-NC 4.0"
URL = "https://dl.fbaipublicfiles.com/parlai/empatheticdialogues/empatheticdialogues.tar.gz"
SHA256 = "56f234d77b7dd1f005fd365bb17769cfe346c3c84295b69bc069c8ccb83be03d"
SPLITS = ("train", "valid", "test")
COLUMNS = ("conv_id", "utterance_idx", "utterance")
_SEPARATORS = ",;\t|"
_RATINGS = re.compile(r"(\d(\|\d)+_?)*+")


def download(name: str) -> str:
    """The local path of `empatheticdialogues:SPLIT`. The name alone means the training split."""
    split = name.lower().partition(":")[2] or "train"
    if split not in SPLITS:
        raise unknown(f"{NAME} split", split, SPLITS)
    return fetch(URL, SHA256, [f"{NAME}/{split}.csv"])[0]


def header_of(line: str) -> tuple[str, list[str]] | None:
    """The separator and the column names, if this line is the header."""
    for separator in _SEPARATORS:
        names = [name.strip(' "').lower().replace(" ", "_") for name in line.split(separator)]
        if set(COLUMNS) <= set(names):
            return separator, names
    return None


def _surplus_is_harmless(cells: list[str], names: list[str]) -> bool:
    """Valid and test can carry an unnamed field of candidate replies. A bare comma in the text adds a field too."""
    row = dict(zip(names, cells, strict=False))
    if not row.get("speaker_idx", "0").isdigit():
        return False
    after_text = cells[names.index("utterance") + 1]
    candidates = len(cells) == len(names) + 1 and "|" in cells[-1] and not _RATINGS.fullmatch(cells[-1])
    return candidates or bool(_RATINGS.fullmatch(after_text))


def read(lines: list[tuple[int, str]], file: str, left_out: Counter[str]) -> Iterator[Pair]:
    """Pairs from numbered lines, of which the first is the header."""
    separator, names = header_of(lines[0][1]) or ("", [])
    if repeated := [name for name in COLUMNS if names.count(name) > 1]:
        raise InputError(f"{file}, line {lines[0][0]}: two columns are named {repeated[0]}; remove one")
    rows = [(number, line) for number, line in lines[1:] if line.strip(f'{separator} "') and not header_of(line)]

    # The published files take quotes as plain characters, but a spreadsheet saves them as quoted CSV.
    cell = rf'"(?:[^"]|"")*+"|[^"{re.escape(separator)}]*+'
    well_formed = re.compile(rf"(?:{cell})(?:{re.escape(separator)}(?:{cell})){{{len(names) - 1},}}")
    quoted = all(well_formed.fullmatch(line) for _, line in rows)

    conversations: dict[str, dict[int, Message]] = defaultdict(dict)
    emotions = {}
    for number, line in rows:
        where = f"{file}, line {number}"
        cells = next(csv.reader([line], delimiter=separator)) if quoted else line.split(separator)
        if len(cells) > len(names) and _surplus_is_harmless(cells, names):
            cells = cells[: len(names)]
        if len(cells) != len(names):
            raise InputError(
                f"{where}: {len(cells)} fields where the header has {len(names)}; "
                "keep each message on one line and write its commas as _comma_"
            )
        row = dict(zip(names, map(str.strip, cells), strict=True))
        if not row["conv_id"]:
            raise InputError(f"{where}: conv_id is empty; every row needs one")
        if not re.fullmatch(r"0*[1-9][0-9]{0,8}(\.0)?", row["utterance_idx"]):
            raise InputError(f"{where}: utterance_idx must be a whole number from 1")
        index, said = int(float(row["utterance_idx"])), conversations[row["conv_id"]]
        if index in said:
            raise InputError(f"{where}: {row['conv_id']} has utterance_idx {index} twice; remove one of the rows")
        text = row["utterance"].replace("_comma_", ",")
        said[index] = Message.model_validate({"role": "user" if index % 2 else "assistant", "content": text})
        emotions[row["conv_id"]] = row.get("context", "").lower()

    for name, said in conversations.items():
        messages = [said[index] for index in sorted(said)]
        yield from pairs_of(name, messages, emotions[name], f"{file}, conversation {name}", left_out)
