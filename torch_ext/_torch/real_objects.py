"""Puts back the modules, optimizers and tensors that were there before an estimate, and that it changed."""

import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensor
from torch.nn import Module
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from .fake_values import for_real
from .fakes import Listener, refuse_older_tensor
from .patching import Undo

_CLASSES = (Module, Optimizer, LRScheduler, torch.amp.GradScaler)
# These change a tensor without an op, which a dispatch mode would see.
_TENSOR_METHODS = ("__delattr__", "requires_grad_", "register_hook", "register_post_accumulate_grad_hook")
_DEPTH = 4  # of containers within an attribute, as in an optimizer's param_groups


class RealObjects:
    """It notes an object's state when a thread of the estimate first touches it.

    So what other threads do to their own models meanwhile is left alone.
    """

    def __init__(self, listener: Listener) -> None:
        self._listener = listener
        self._seen: dict[int, weakref.ref[Any]] = {}
        self._restorers: dict[int, Callable[[Any], None]] = {}
        self._generators: dict[int, tuple[torch.Generator, torch.Tensor]] = {}

    def watch(self, undo: Undo) -> None:
        seen, listener = self._seen, self._listener

        def get(owner: object, name: str) -> Any:
            if id(owner) not in seen and listener.is_inside():
                self._note_object(owner)
            return object.__getattribute__(owner, name)

        def noting(method: Callable[..., Any]) -> Callable[..., Any]:
            def call(tensor: torch.Tensor, *args: Any, **options: Any) -> Any:
                self._note_tensor(tensor)
                return method(tensor, *args, **options)

            return call

        def assign(tensor: torch.Tensor, name: str, value: object) -> None:
            if name == "data" and not isinstance(tensor, FakeTensor):
                raise refuse_older_tensor(listener)
            self._note_tensor(tensor)
            set_attribute(tensor, name, value)

        def resize(storage: torch.UntypedStorage, size: int) -> Any:
            if storage.device.type != "meta" and storage.nbytes():
                raise refuse_older_tensor(listener)
            return resize_storage(storage, size)

        set_attribute, resize_storage = torch.Tensor.__setattr__, torch.UntypedStorage.resize_
        undo.callback(self._restore)
        for owner in _CLASSES:
            undo.patch(owner, "__getattribute__", get)
        for name in _TENSOR_METHODS:
            listener.patch(torch.Tensor, name, noting(getattr(torch.Tensor, name)))
        listener.patch(torch.Tensor, "__setattr__", assign)
        listener.patch(torch.UntypedStorage, "resize_", resize)

    def note_argument(self, value: torch.Tensor | torch.Generator) -> None:
        if isinstance(value, torch.Tensor):
            self._note_tensor(value)
        elif value._cdata not in self._generators:  # type: ignore[attr-defined]
            with for_real():
                self._generators[value._cdata] = value, value.get_state()  # type: ignore[attr-defined]

    def _note_tensor(self, tensor: torch.Tensor) -> None:
        if isinstance(tensor, FakeTensor) or id(tensor) in self._seen or tensor.is_meta:
            return
        with for_real():
            is_leaf, requires_grad = tensor.is_leaf, tensor.requires_grad
            grad = tensor.grad if is_leaf else None
            version = None if tensor.is_inference() else tensor._version
            hooks = {
                name: getattr(tensor, name) for name in ("_backward_hooks", "_post_accumulate_grad_hooks")
            }
        contents = list(_contents([vars(tensor), *hooks.values()]))

        def restore(tensor: torch.Tensor) -> None:
            if is_leaf and not tensor.is_leaf and not tensor._is_view():
                tensor.detach_()
            if is_leaf and tensor.is_leaf:
                tensor.requires_grad, tensor.grad = requires_grad, grad
            if version is not None and tensor._version != version:
                torch._C._autograd._unsafe_set_version_counter((tensor,), (version,))
            for name, before in hooks.items():
                if before is None and (added := getattr(tensor, name)):
                    added.clear()
            _refill(contents)

        self._remember(tensor, restore)

    def _note_object(self, owner: Any) -> None:
        self._remember(owner, None)
        if not (variables := vars(owner)):
            return  # it is being made
        kind = type(owner)
        # A model's configuration is an object of its own, and is changed with the model.
        helpers = [vars(value) for value in variables.values() if is_plain_object(value)]
        contents = [*_contents([variables]), *_contents(helpers, depth=1)]

        def restore(owner: Any) -> None:
            if type(owner) is not kind:  # as by a parametrization
                object.__setattr__(owner, "__class__", kind)
            _refill(contents)

        self._remember(owner, restore)

    def _remember(self, owner: object, restore: Callable[[Any], None] | None) -> None:
        key, seen, restorers = id(owner), self._seen, self._restorers
        seen[key] = weakref.ref(owner, lambda _: (seen.pop(key, None), restorers.pop(key, None)))
        if restore is not None:
            restorers[key] = restore

    def _restore(self) -> None:
        while self._restorers:
            key, restore = self._restorers.popitem()
            if (owner := self._seen[key]()) is not None:
                with for_real():
                    restore(owner)
        self._seen.clear()
        for generator, state in self._generators.values():
            generator.set_state(state)


def is_plain_object(value: object) -> bool:
    is_instance = type(value).__dictoffset__ and type(value).__new__ is object.__new__
    return bool(is_instance) and not issubclass(type(value), _CLASSES)


def _contents(values: list[Any], depth: int = _DEPTH) -> Iterator[tuple[Any, list[Any]]]:
    """Each dictionary, list and set among the values and within them, with what it holds now."""
    for value in values if depth else ():
        if issubclass(type(value), dict | list | set):
            yield value, _items(value)
            yield from _contents(list(value.values() if isinstance(value, dict) else value), depth - 1)


def _items(container: Any) -> list[Any]:
    return (
        [part for item in container.items() for part in item] if isinstance(container, dict) else [*container]
    )


def _refill(contents: list[tuple[Any, list[Any]]]) -> None:
    for container, before in contents:
        if list(map(id, _items(container))) == list(map(id, before)):
            continue
        container.clear()
        if isinstance(container, list):
            container.extend(before)
        else:
            container.update(
                zip(before[::2], before[1::2], strict=True) if isinstance(container, dict) else before
            )
