"""What the names of groups say about a layout: splits, and runs of like groups."""

import collections
import glob
import os
import posixpath
import re
from collections.abc import Callable, Iterator
from typing import Any

from h5_tfds import limits
from h5_tfds.errors import Error, Offer, listed
from h5_tfds.examples.options import SplitSpec
from h5_tfds.examples.values import Variable
from h5_tfds.hdf5.source import Source
from h5_tfds.hdf5.tree import Dataset, Group, Node

SPLIT_NAMES = ("train", "test", "val", "valid", "validation")
SIDE_BYTES = 4 * limits.MIB

_NUMBER = re.compile(r"[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}|\d+")
_EPISODE = re.compile(r"demo|ep|traj|trial|run|clip|sample|step|frame|event|read", re.IGNORECASE)


def split_groups(
    root: Group, spec: SplitSpec, shown_as: Callable[[str], str | None]
) -> Iterator[tuple[str, Node, list[Node]]]:
    """(split, its group, the nodes beside it), or the root itself if no groups name splits."""
    parent, links = root, root.links()
    while len(links) == 1 and next(iter(links)).lower() not in SPLIT_NAMES:
        if not isinstance(only := parent.child(*next(iter(links.items()))), Group):
            break
        parent, links = only, only.links()
    named = (parent.child(name, links[name]) for name in links if name.lower() in SPLIT_NAMES)
    groups = [node for node in named if isinstance(node, Group)]
    paths = [field.path or "" for field in spec.fields or ()]
    # Fields that spell out the way from the root say that the user sees no splits there.
    spelt_out = any(p[:1].isalnum() and root.child(p.split("/")[0]) for p in paths)
    if not groups or spelt_out or "*" in paths:
        yield spec.name or "train", root, []
        return
    names = [group.name.lower() for group in groups]
    if len(set(names)) < len(names) or (spec.name and spec.name not in names):
        raise Error(
            f"{root.source.name}: the groups {listed(g.path for g in groups)} look like splits, "
            "but do not tell which is which. Give each split its `root`, in `splits`."
        )
    others = (n for n in links if shown_as(n) and n not in [group.name for group in groups])
    beside = [] if paths else [n for o in others if isinstance(n := parent.child(o), Node)]
    for name, group in sorted(zip(names, groups), key=lambda pair: pair[0] != "train"):
        if spec.name in (None, name):
            yield name, group, beside


def check_beside_splits(variable: Variable, source: Source, group: Node) -> None:
    """Beside split groups there may be side tables, but no data that would go unread."""
    assert group.parent is not None
    own = posixpath.dirname(variable.path)
    like_a_split = own != group.parent.path and isinstance(group, Group)
    like_a_split = like_a_split and group.child(posixpath.basename(variable.path)) is not None  # type: ignore[attr-defined]
    if like_a_split or variable.values.nbytes > SIDE_BYTES:
        paths = [n.path for name in group.parent.links() if (n := group.parent.child(name))]
        paths = [p for p in paths if p == own or posixpath.basename(p).lower() in SPLIT_NAMES]
        splits = {re.sub(r"\W", "_", posixpath.basename(p).lower()): {"root": p} for p in paths}
        raise Error(
            f"{source.name}: {variable.path} lies beside the split groups, and belongs to none.",
            [Offer("read these groups as the splits", {"splits": splits})],
        )


def refuse_runs(group: Group, root: Node, pattern: str) -> None:
    """A run of like groups may be episodes or their steps, but is never a feature for each."""
    links = group.links()
    families = collections.defaultdict(list)
    for name in links:
        families[_NUMBER.sub("#", name)].append(name)
    for family, names in [*families.items(), ("", list(links))]:
        if len(names) < (2 if family else 5):
            continue
        some = names[:3] if family else names[:8]
        nodes = [group.child(name, links[name]) for name in some]
        if all(isinstance(node, Group) for node in nodes):
            members = [set(node.links()) for node in nodes if isinstance(node, Group)]
            alike = set.intersection(*members) if family else members.count(members[0]) == len(some)
            # A few numbered cameras or arms within an episode are features.
            devices = glob.has_magic(pattern) and len(names) <= 8 and not _EPISODE.match(family)
            if not (alike and members[0]) or devices:
                continue
        elif family and len(names) >= 10 and all(isinstance(node, Dataset) for node in nodes):
            shapes = {node.id.shape or () for node in nodes if isinstance(node, Dataset)}
            if len(shapes) == 1 and len(shapes.pop()) < 2:  # The columns of a table.
                continue
        else:
            continue
        start = pattern if glob.has_magic(pattern) else root.path
        inside = posixpath.relpath(group.path, root.path)
        wanted = posixpath.normpath(posixpath.join(start, inside, glob_for(names))).lstrip("/")
        raise Error(
            f"{group.source.name}: {group.path} holds a run of {len(names):,} like entries "
            f"({listed(names, 3)}), which can be read in two ways. "
            "(If each is a feature, name them in `fields`.)",
            [
                Offer("read each as one example", {"root": wanted, "axis": None}),
                Offer("read each of their rows as one example", {"root": wanted}),
            ],
        )


def each_of(group: str) -> dict[str, Any]:
    return {"root": posixpath.join(group, "*").lstrip("/"), "axis": None}


def numbers_as_globs(path: str) -> str:
    return _NUMBER.sub("*", path)


def glob_for(names: list[str]) -> str:
    shared = os.path.commonprefix([_NUMBER.sub("\0", name) for name in names])
    return glob.escape(shared.partition("\0")[0]) + "*"
