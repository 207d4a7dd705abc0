"""Whether an encoder, a transform or a collator is the same as one that was seen before."""

import copyreg
import dis
import hashlib
import os
import sys
import sysconfig
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache, partialmethod
from io import BytesIO
from itertools import pairwise
from pathlib import Path
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from .cache import digest

_MOST_PARTS = 10**6
_SCALARS = (type(None), type(...), bool, int, float, complex, str, bytes)
_LIBRARY_FOLDERS = {"site-packages", "dist-packages"}
_IS_WRITTEN_IN_PYTHON = 1 << 9


class Identity(NamedTuple):
    """A digest of code, attributes and weights, and the libraries whose code it only names."""

    digest: str
    libraries: dict[str, str]


_before_use: dict[str, Identity] = {}


def identity(value: Any) -> Identity | None:
    """None if a part of it cannot be looked into, such as an open file or a lock."""
    walk = _Walk()
    try:
        found = Identity(walk.digest_of([walk.digest_of(value), walk.environment]), walk.libraries)
    except Exception:  # An object's own way to pickle may raise anything.
        return None
    return _before_use.get(digest(found), found)


@contextmanager
def in_use(value: Any) -> Iterator[Identity | None]:
    """What it changes in itself while it runs, such as a count or a memo, makes it no other."""
    before = identity(value)
    try:
        yield before
    finally:
        if before and (after := identity(value)):
            _before_use[digest(after)] = before


def differ(first: Sequence[Any] | None, second: Sequence[Any] | None) -> bool | None:
    """Whether two identities, perhaps of two machines, differ. None if there is no telling."""
    if not (first and second):
        return None
    (digest_1, libraries_1), (digest_2, libraries_2) = first, second
    if any(libraries_1[name] != libraries_2[name] for name in libraries_1.keys() & libraries_2):
        return None
    return digest_1 != digest_2


def tensor_facts(tensor: torch.Tensor) -> list[Any]:
    flat = tensor.detach().cpu().contiguous().flatten().view(torch.uint8).numpy()
    return [str(tensor.dtype), list(tensor.shape), hashlib.sha1(flat.data).hexdigest()]


class _Walk:
    """Follows a user's own code into all that it uses, but only names a library's."""

    def __init__(self) -> None:
        self.libraries = {"python": str(sys.implementation.cache_tag)}
        self._seen: dict[int, tuple[Any, str]] = {}
        self._texts: set[str] = set()

    @property
    def environment(self) -> list[tuple[str, str]]:
        """If its code reads variables, all that any text in it names."""
        reads_some = {"environ", "getenv"} & self._texts
        return sorted(item for item in os.environ.items() if reads_some and item[0] in self._texts)

    def digest_of(self, value: Any) -> str:
        if type(value) is str:
            self._texts.add(value)
        if type(value) in _SCALARS:
            return repr(value)
        if id(value) not in self._seen:
            if len(self._seen) > _MOST_PARTS:
                raise OverflowError
            # Holding the value keeps another from getting its id.
            self._seen[id(value)] = value, "a circle"
            self._seen[id(value)] = value, digest(list(map(self.digest_of, self._parts(value))))
        return self._seen[id(value)][1]

    def _parts(self, value: Any) -> Sequence[Any]:
        if type(value) in (list, tuple):
            return value
        if type(value) is dict:
            return ["dict", *value.items()]
        if isinstance(value, set | frozenset):
            return ["set", *sorted(map(self.digest_of, value))]
        if isinstance(value, torch.Tensor):
            return tensor_facts(value)
        if isinstance(value, np.ndarray) and not value.dtype.hasobject:
            return [str(value.dtype), value.shape, hashlib.sha1(value.tobytes()).hexdigest()]
        if isinstance(value, type):
            return self._class(value)
        if isinstance(value, FunctionType):
            return self._function(value)
        if isinstance(value, CodeType):
            return _instructions(value)
        if isinstance(value, MethodType):
            return [value.__func__, value.__self__]
        if isinstance(value, staticmethod | classmethod):
            return [value.__func__]
        if isinstance(value, property):
            return [value.fget]
        if isinstance(value, ModuleType) and self._is_library(value.__name__):
            return [value.__name__]
        if isinstance(value, ModuleType):  # It is handed on, so any of its names may count.
            return sorted(item for item in vars(value).items() if not item[0].startswith("__"))
        if isinstance(value, torch.jit.ScriptModule):
            torch.jit.save(value, saved := BytesIO())
            return [hashlib.sha1(saved.getbuffer()).hexdigest()]
        if isinstance(value, nn.Module):
            # Hooks are filed under a global count, and the mode is not the module's to keep.
            own = {k: list(v.values()) if _holds_hooks(k, v) else v for k, v in vars(value).items()}
            return [type(value), *sorted((own | {"training": None}).items())]
        return self._object(value)

    def _object(self, value: Any) -> list[Any]:
        reduce = copyreg.dispatch_table.get(type(value))
        reduced = reduce(value) if reduce else value.__reduce_ex__(4)
        if isinstance(reduced, str):
            return [type(value), reduced, getattr(value, "__wrapped__", None)]
        parts = [list(part) if isinstance(part, Iterator) else part for part in reduced]
        # Its own way to pickle may leave attributes out.
        is_own = not self._is_library(type(value).__module__)
        return [*parts, getattr(value, "__dict__", None) if is_own else None]

    def _class(self, kind: type) -> list[Any]:
        # A class from `exec` claims to be built in.
        is_from_exec = kind.__module__ == "builtins" and kind.__flags__ & _IS_WRITTEN_IN_PYTHON
        if not is_from_exec and self._is_library(kind.__module__):
            return [kind.__module__, kind.__qualname__, kind.__bases__]
        members = [
            (name, getattr(member, "func", member) if hasattr(member, "attrname") else member)
            for name, member in vars(kind).items()
            if isinstance(member, FunctionType | partialmethod | staticmethod | classmethod)
            or not name.startswith(("__", "_abc_"))
        ]
        return [kind.__name__, kind.__bases__, *sorted(members)]

    def _function(self, function: FunctionType) -> list[Any]:
        closure = [cell.cell_contents for cell in function.__closure__ or ()]
        if self._is_library(module := function.__globals__.get("__name__", "")):
            return [module, function.__qualname__, closure]
        names = _names(function.__code__)
        defaults, scope = [function.__defaults__, function.__kwdefaults__], function.__globals__
        if {"globals", "eval", "exec"} & set(loaded := _loaded_whole(function.__code__)):
            raise LookupError("It may use anything.")
        whole = [scope[name] for name in loaded if isinstance(scope.get(name), ModuleType)]
        code = function.__code__
        keywords = code.co_varnames[
            code.co_posonlyargcount : code.co_argcount + code.co_kwonlyargcount
        ]
        return [code, keywords, defaults, closure, self._used(names, scope), vars(function), whole]

    def _used(self, names: list[str], scope: Mapping[str, Any], *outer: object) -> dict[str, Any]:
        """What these names stand for. Of a user's module, only what they name in it."""
        return {
            name: value not in outer and self._used(names, vars(value), *outer, value)
            if isinstance(value := scope[name], ModuleType) and not self._is_library(value.__name__)
            else value
            for name in names
            if name in scope and not name[:2] == name[-2:] == "__"
        }

    def _is_library(self, module: str) -> bool:
        if edition := _edition(module):
            self.libraries[module] = edition
        return edition is not None


@cache
def _edition(name: str) -> str | None:
    """What tells one release of a library's module from another. None for a user's own."""
    top = name.partition(".")[0]
    package = sys.modules.get(top)
    if top in (__name__.partition(".")[0], *sys.builtin_module_names):
        return ""
    place = getattr(package, "__file__", None) or next(iter(getattr(package, "__path__", [])), None)
    if place is None or top == "__main__":
        return None
    if not _LIBRARY_FOLDERS.intersection(Path(place).parts):
        return "" if Path(place).is_relative_to(sysconfig.get_path("stdlib")) else None
    source = Path(getattr(sys.modules.get(name), "__file__", None) or "")
    content = source.read_bytes() if source.suffix == ".py" and source.is_file() else b""
    return f"{getattr(package, '__version__', '')} {hashlib.sha1(content).hexdigest()[:8]}"


def _holds_hooks(name: str, value: Any) -> bool:
    return name.startswith("_") and "_hooks" in name and isinstance(value, dict)


def _names(code: CodeType) -> list[str]:
    return sorted({name for each in _codes(code) for name in each.co_names})


def _codes(code: CodeType) -> Iterator[CodeType]:
    yield code
    for const in code.co_consts:
        yield from _codes(const) if type(const) is CodeType else ()


def _loaded_whole(code: CodeType) -> list[str]:
    """The global names that it does more with than take an attribute."""
    pairs = (pair for each in _codes(code) for pair in pairwise(dis.get_instructions(each)))
    return [
        step.argval
        for step, following in pairs
        if step.opname == "LOAD_GLOBAL" and following.opname not in ("LOAD_ATTR", "LOAD_METHOD")
    ]


def _instructions(code: CodeType) -> list[Any]:
    """What code does, without its comments, its variables' names, or how a method is fetched."""
    kept = [step for step in dis.get_instructions(code) if step.opname not in ("PUSH_NULL", "NOP")]
    offsets, parts = [step.offset for step in kept], []
    for step in kept:
        if step.opcode in dis.hasjrel + dis.hasjabs:
            argument = int(np.searchsorted(offsets, step.argval))
        elif step.opcode in dis.hasconst:
            argument = code.co_consts[step.arg or 0]
        else:
            argument = step.argval if step.opcode in dis.hasname else step.arg
        parts += [step.opname.replace("LOAD_METHOD", "LOAD_ATTR"), argument]
    return parts
