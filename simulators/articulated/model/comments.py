"""Carries the comments of an XML file over to the document that replaces it. MuJoCo's writer keeps only the first."""

import collections
from collections.abc import Hashable
from xml.etree.ElementTree import Element


def carry_comments(old: Element, new: Element) -> None:
    """Each goes before the element that it stood before, or else to the end of its parent or of the document."""
    old_keys, new_keys = _keys(old), _keys(new)
    counterparts = {key: element for element, key in new_keys.items()}
    parents = {child: parent for parent in new.iter() for child in parent}
    present = collections.Counter(_words(element) for element in new.iter() if _is_comment(element))
    for parent in old.iter():
        children = list(parent)
        for place, comment in enumerate(children):
            if not _is_comment(comment):
                continue
            present[_words(comment)] -= 1
            if present[_words(comment)] >= 0:
                continue
            following = next((old_keys[own] for own in children[place:] if not _is_comment(own)), None)
            anchor = counterparts.get(following)
            if anchor is not None and anchor in parents:
                parents[anchor].insert(list(parents[anchor]).index(anchor), comment)
            else:
                counterparts.get(old_keys[parent], new).append(comment)


def _is_comment(element: Element) -> bool:
    return not isinstance(element.tag, str)


def _words(comment: Element) -> str:
    return " ".join((comment.text or "").split())


def _keys(root: Element) -> dict[Element, Hashable]:
    """Each element's tag and name, and its number among those that have the same."""
    counts, keys = collections.Counter[Hashable](), dict[Element, Hashable]()
    for element in root.iter():
        kind = element.tag, element.get("name")
        counts[kind] += 1
        keys[element] = kind, counts[kind]
    return keys
