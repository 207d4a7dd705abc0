"""What an encoder or a transform computes, as a cache key."""

import hashlib
import inspect
from collections.abc import Mapping
from enum import Enum
from functools import partial
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import nn

_DEEPEST = 12
_WORKING_METHODS = ("__call__", "apply", "forward", "windows", "anchors")


def identity(value: Any, depth: int = 0) -> Any:
    """JSON data from a value's weights, code and constructor settings."""

    def of(part: Any) -> Any:
        return identity(part, depth + 1)

    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, torch.Tensor):
        flat = value.detach().cpu().contiguous().flatten().view(torch.uint8).numpy()
        return [str(value.dtype), list(value.shape), hashlib.sha1(flat.data).hexdigest()]
    if isinstance(value, np.ndarray | np.generic):
        return [str(value.dtype), list(value.shape), hashlib.sha1(value.tobytes()).hexdigest()]
    if depth > _DEEPEST or isinstance(value, ModuleType | type):
        return getattr(value, "__name__", type(value).__name__)
    if isinstance(value, Mapping):
        return [[str(key), of(item)] for key, item in value.items()]
    if isinstance(value, list | tuple):
        return list(map(of, value))
    if isinstance(value, set | frozenset):
        return sorted(map(str, value))
    if isinstance(value, CodeType):
        return [value.co_code.hex(), value.co_names, of(value.co_consts)]
    if isinstance(value, FunctionType):
        closure = [cell.cell_contents for cell in value.__closure__ or ()]
        return of([value.__code__, value.__defaults__, closure])
    if isinstance(value, MethodType):
        return of([value.__name__, value.__self__])
    if isinstance(value, partial):
        return of([value.func, value.args, value.keywords])
    if isinstance(value, nn.Module):
        return [[name, _module_identity(module, depth)] for name, module in value.named_modules()]
    if hasattr(value, "__dict__") and not isinstance(value, Enum) and not inspect.isroutine(value):
        methods = [
            vars(kind).get(name) for kind in type(value).__mro__ for name in _WORKING_METHODS
        ]
        code = [method.__code__ for method in methods if isinstance(method, FunctionType)]
        return [type(value).__qualname__, of(code), of(_settings(value))]
    return repr(value).partition(" at 0x")[0]


def _module_identity(module: nn.Module, depth: int) -> Any:
    own = dict(module.named_parameters(recurse=False)) | dict(module.named_buffers(recurse=False))
    parts = [type(module).__qualname__, module.extra_repr(), _settings(module), own]
    forward = getattr(type(module).forward, "__code__", None)
    return identity([*parts, forward], depth + 1)


def _settings(value: Any) -> dict[str, Any]:
    """Attributes that bear a constructor parameter's name. Others may be counters or caches."""
    names = set()
    for kind in type(value).__mro__:
        if inspect.isfunction(constructor := vars(kind).get("__init__")):
            names.update(inspect.signature(constructor).parameters)
    return {name: item for name, item in vars(value).items() if name.lstrip("_") in names}
