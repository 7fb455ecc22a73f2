"""What was skipped or repaired in a map, for `maps show`."""

from __future__ import annotations

import xml.etree.ElementTree as ET

MAX_NAMED = 6  # places that one warning lists; it counts the rest
ORIGINAL_ID = "originalId"  # the attribute that keeps an id which had to be replaced


def name_of(element: ET.Element) -> str:
    """An element as its file calls it, such as "road 7"."""
    return f"{element.tag} {element.get(ORIGINAL_ID, element.get('id'))}"


class MapWarnings:
    """Gathers the places where each thing happened, so that a large town still gives a short list."""

    def __init__(self) -> None:
        self._places: dict[str, dict[str, None]] = {}  # ordered sets

    def add(self, what: str, place: str) -> None:
        self._places.setdefault(what, {})[place] = None

    def __len__(self) -> int:
        return sum(map(len, self._places.values()))

    def sentences(self) -> list[str]:
        sentences = []
        for what, places in self._places.items():
            named = ", ".join(list(places)[:MAX_NAMED])
            rest = f" and {len(places) - MAX_NAMED:,} more" if len(places) > MAX_NAMED else ""
            sentences.append(f"{what}: {named}{rest}.")
        return sentences
