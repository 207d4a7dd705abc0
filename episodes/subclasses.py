"""The names that a user's subclass keeps for itself, which a newer option must leave alone."""

import dis
import inspect
from collections.abc import Iterable


def names_bound_by(classes: Iterable[type]) -> set[str]:
    """Those that they define, and the attributes that their methods assign to."""
    members = [member for kind in classes for member in vars(kind).items()]
    methods = (inspect.unwrap(member) for _, member in members if inspect.isfunction(member))
    steps = (step for method in methods for step in dis.get_instructions(method))
    assigned = {step.argval for step in steps if step.opname == "STORE_ATTR"}
    return assigned.union(name for name, _ in members)
