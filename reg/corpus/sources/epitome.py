"""EPITOME (Sharma et al. 2020): Reddit posts and replies, in one file for each attribute that people labelled."""

from reg.corpus.download import fetch

NAME = "epitome"
TERMS = (
    "EPITOME (Sharma et al. 2020), Copyright 2019-2020 University of Washington, labelled by the authors' crowd "
    "workers. Non-commercial use only, with credit."
)
ORIGIN = (
    "https://raw.githubusercontent.com/behavioral-data/Empathy-Mental-Health/"
    "0e11f98901527550885dbf253bd2af92dbcec43b/dataset"
)
ATTRIBUTES = {
    "emotional-reactions": "emotional_presence",
    "interpretations": "interpretation",
    "explorations": "exploration",
}
"""Maps each file's stem to its attribute. Only the file's name says which attribute its `level` column rates."""
_SHA256 = {
    "emotional-reactions": "225b28ffdc257f8a997d557eb937e78b68235e6203c87c7e2203d00fef8545cc",
    "interpretations": "2cedbe4252c919d22a6f46685afa16d3192a91e3306c2d4a386be12a30ad3f29",
    "explorations": "9efa1af8e0537c16894379598f2076cb380ae18aacd9a8d26ebd381f5b7f9645",
}


def download(name: str) -> list[str]:
    """Download the three files and return their local paths. `name` is unused, as the corpus has no splits."""
    return [fetch(f"{ORIGIN}/{stem}-reddit.csv", checksum)[0] for stem, checksum in _SHA256.items()]
