"""Where a dataset's readers come from: a format, its own options, and the roots."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

from ..episodes import DatasetError, Reader
from ..episodes.errors import check_choice
from ..episodes.subclasses import names_bound_by
from ..storage import Cache, EpisodeStore
from ..storage.identity import identity
from ..storage.remote import located, refuse_secrets_in

Roots = str | Path | list[str | Path]


@dataclass(frozen=True)
class Source:
    """It touches no file until `readers` is called.

    Attributes:
        options: Arguments of the reader's constructor, and of its `without_root`.
        open_root: Opens one root in place of the reader's constructor.
        in_use: Names the features that an episode must have whole, in place of the collator.
    """

    reader_class: type[Reader]
    root: Roots | None = None
    options: Mapping[str, Any] = field(default_factory=dict)
    open_root: Callable[[Path], Reader] | None = None
    in_use: Callable[[EpisodeStore], list[str]] | None = None

    def __post_init__(self) -> None:
        refuse_secrets_in(self.root, "root")
        for name, parameter in options_of(self.reader_class).items():
            if name in self.options and get_origin(parameter.annotation) is Literal:
                check_choice(name, self.options[name], get_args(parameter.annotation))
        stand_in = next(iter(named_parameters(self.reader_class.without_root)), None)
        if stand_in and bool(self.root) == (self.options.get(stand_in) is not None):
            found = "both" if self.root else "neither"
            raise DatasetError(f"Expected `root` or `{stand_in}`, found {found}.")
        for name, parameter in named_parameters(self.reader_class).items() if stand_in else ():
            if not self.root and self.options.get(name, parameter.default) != parameter.default:
                raise DatasetError(f"`{name}`: such options need a `root`, found a `{stand_in}`.")

    def at(self, root: Roots) -> "Source":
        """The same format and options, for other data."""
        stand_ins = named_parameters(self.reader_class.without_root)
        kept = {name: value for name, value in self.options.items() if name not in stand_ins}
        return replace(self, root=root, options=kept)

    def cache(self, folder: str | Path | None, limit: int | str | None = None) -> Cache:
        """Another package's reader may change, and its fingerprint may leave out an option."""
        if _is_ours(self.reader_class) and not self.open_root:
            return Cache(folder, limit)
        opens = getattr(self.open_root, "__func__", self.open_root)
        return Cache(folder, limit).for_code(
            identity([self.reader_class, opens, dict(self.options)])
        )

    def cache_after(self, readers: Sequence[Reader], cache: Cache) -> Cache:
        """`open_root` may have given a user's reader settings that no option shows. So ask new ones."""
        if not self.open_root or all(_is_ours(type(reader)) for reader in readers):
            return cache
        return cache.for_code(identity(list(map(_users_part, readers))))

    def readers(
        self, cache: Cache, option: str = "root", storage_options: Mapping[str, Any] | None = None
    ) -> list[Reader]:
        root = self.root
        if not root and named_parameters(self.reader_class.without_root):
            root = self.reader_class.without_root(**self._taken_by(self.reader_class.without_root))
        if isinstance(root, Reader):
            return [root]
        paths = [root] if isinstance(root, str | Path) else list(root or [])
        if not paths or "" in paths:
            raise DatasetError(f"{option}: expected a path or a list of paths, found {root!r}.")
        roots = [located(path, option, storage_options, cache) for path in paths]
        return [self.open_root(r) if self.open_root else self.reader(r, cache) for r in roots]

    def reader(self, root: Path, cache: Cache) -> Reader:
        """The constructor gets the cache, and whether there are other roots, if it asks for them."""
        wanted, options = named_parameters(self.reader_class), self._taken_by(self.reader_class)
        if "cache" in wanted and "Cache" in str(wanted["cache"].annotation):
            options["cache"] = cache
        if "is_one_of_several" in wanted:
            is_list = isinstance(self.root, Sequence) and not isinstance(self.root, str)
            options["is_one_of_several"] = is_list and len(self.root) > 1  # pyright: ignore
        return self.reader_class(root, **options)

    def _taken_by(self, function: Callable[..., Any]) -> dict[str, Any]:
        return {
            name: value
            for name, value in self.options.items()
            if name in named_parameters(function)
        }


def _is_ours(kind: type) -> bool:
    return kind is Reader or kind.__module__.startswith(f"{__package__}.")


def _users_part(reader: Reader) -> list[Any]:
    """Its class, and the attributes that the user's code has given it."""
    kinds = type(reader).__mro__
    only_ours = names_bound_by(filter(_is_ours, kinds))
    only_ours -= names_bound_by(kind for kind in kinds if not _is_ours(kind))
    return [type(reader), {n: vars(reader)[n] for n in sorted(vars(reader).keys() - only_ours)}]


@cache
def options_of(reader_class: type[Reader]) -> dict[str, inspect.Parameter]:
    """The options that a format has of its own."""
    own = list(named_parameters(reader_class).items())[1:]
    named = dict(own) | named_parameters(reader_class.without_root)
    return {name: p for name, p in named.items() if name not in ("cache", "is_one_of_several")}


@cache
def named_parameters(function: Callable[..., Any]) -> dict[str, inspect.Parameter]:
    """A class that takes `**kwargs` is taken to pass them on to its parent."""
    found = inspect.signature(function).parameters
    own = {n: p for n, p in found.items() if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)}
    if isinstance(function, type) and any(p.kind == p.VAR_KEYWORD for p in found.values()):
        parent = next((kind for kind in function.__mro__[1:] if issubclass(kind, Reader)), Reader)
        inherited = list(named_parameters(parent).items())
        # The first is the root, whatever each calls it.
        own |= {name: p for name, p in inherited[bool(own) :] if name not in own}
    return own
