"""Fields of a dataclass whose values are made when they are first read."""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar, cast

Value = TypeVar("Value")


class _Recipe(partial):
    pass


def later(make: Callable[..., Value], *arguments: Any) -> Value:
    """Stands for `make(*arguments)` in a deferrable field. The arguments must not change."""
    return cast(Value, _Recipe(make, *arguments))


class _Field:
    def __init__(self, name: str) -> None:
        self._name = name

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        if instance is None:
            return self
        if isinstance(value := vars(instance)[self._name], _Recipe):
            value = vars(instance)[self._name] = value()
        return value

    def __set__(self, instance: Any, value: Any) -> None:
        vars(instance)[self._name] = value


def deferrable(*names: str) -> Callable[[type[Value]], type[Value]]:
    """Lets these fields of a dataclass take a `later`. Copies and pickles hold the values."""

    def decorate(cls: Any) -> Any:
        for name in names:
            setattr(cls, name, _Field(name))
        cls.__getstate__ = lambda self: {name: getattr(self, name) for name in vars(self)}
        return cls

    return decorate
