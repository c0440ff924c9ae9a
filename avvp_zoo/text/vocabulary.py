"""Hierarchies of common audio and visual concepts."""

import re
from collections import defaultdict
from collections.abc import Iterable
from functools import cache
from importlib.resources import files

_ARTICLES = ("a", "an", "the")
_PLURAL = re.compile(r"(?<=ss|sh|ch)es$|(?<=\w[^s])s$")
_PARENTHETICAL = re.compile(r"\s*\(.*?\)")
_ALTERNATIVES = re.compile(r",|/| or ", re.IGNORECASE)


def tokenize_words(query: str) -> list[str]:
    """Return the words of `query` without case, articles or plural endings."""
    tokens = re.findall(r"[^\W_]+", query.casefold())
    return [_PLURAL.sub("", word) for word in tokens if word not in _ARTICLES]


def split_alternatives(query: str) -> list[str]:
    """Split a name such as `Violin_or_cello` or `chicken, rooster`."""
    names = (name.strip() for name in _ALTERNATIVES.split(query.replace("_", " ")))
    return list(filter(None, names)) or [query]


def _to_lookup_key(query: str) -> str:
    return "".join(tokenize_words(query))


class Vocabulary:
    """A hierarchy of concepts, read from the lines of a file in `vocabularies/`.

    Attributes:
        concepts: The sorted concepts that are events themselves, excluding abstract groups.
    """

    def __init__(self, lines: Iterable[str]) -> None:
        self._children = defaultdict[str, list[str]](list)
        self._parents = defaultdict[str, list[str]](list)
        self._by_name = defaultdict[str, set[str]](set)
        self._by_word = defaultdict[str, set[str]](set)
        groups = set()
        for line in lines:
            header, _, children = line.partition(": ")
            concept, *synonyms = header.strip("[]").split(" | ")
            self._children[concept] += filter(None, children.split("; "))
            for name in synonyms:
                self._by_name[_to_lookup_key(name)].add(concept)
            if header.startswith("["):
                groups.add(concept)
        for parent, child_concepts in self._children.items():
            for child in child_concepts:
                self._parents[child].append(parent)
        all_concepts = set(self._children).union(*self._children.values())
        for concept in all_concepts:
            base_name = _PARENTHETICAL.sub("", concept)
            for name in (concept, base_name, *base_name.split(", ")):
                self._by_name[_to_lookup_key(name)].add(concept)
            for word in tokenize_words(concept):
                self._by_word[word].add(concept)
        self.concepts = sorted(all_concepts - groups)

    def collect_descendants(self, concepts: Iterable[str]) -> set[str]:
        """Return `concepts` and all their descendants."""
        roots = set(concepts)
        return roots.union(*(self.collect_descendants(self._children.get(concept, ())) for concept in roots))

    def collect_ancestors(self, concepts: Iterable[str]) -> set[str]:
        """Return `concepts` and all their ancestors."""
        leaves = set(concepts)
        return leaves.union(*(self.collect_ancestors(self._parents.get(concept, ())) for concept in leaves))

    def find_concepts(self, query: str) -> set[str]:
        """Return the concepts that `query` names, as `Cars` or `violin or cello` do.

        A single word that names none matches those that contain it: `frying` matches `food frying in a pan`.
        """
        matches = set[str]().union(
            *(self._by_name.get(_to_lookup_key(name), ()) for name in split_alternatives(query))
        )
        return (
            self._by_name.get(_to_lookup_key(query))
            or matches
            or self._by_word.get(_to_lookup_key(query), set())
        )


def _read_vocabulary_lines(name: str) -> list[str]:
    text = (files("avvp_zoo.text") / "vocabularies" / f"{name}.txt").read_text("utf-8")
    return [line for line in text.splitlines() if not line.startswith("#")]


@cache
def load_vocabulary(modality: str) -> Vocabulary:
    return Vocabulary(_read_vocabulary_lines(modality))


@cache
def load_audioset_counts() -> dict[str, int]:
    """Return AudioSet's classes in their official order, with the number of clips of each."""
    return {
        name: int(count)
        for count, name in (line.split(" ", 1) for line in _read_vocabulary_lines("audioset"))
    }
