"""Labels blocks of memory with who holds them. A label holds for the block's whole life, also its past."""

import threading
import time
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch.nn import Module
from torch.optim import Optimizer

from .._torch import holders
from .._torch.foreign_memory import watch_foreign_memory
from .._torch.patching import Undo, attempt
from ..formats.spool.memory import Role
from .compilation import never_compiled

_LOSS = "Some memory has the wrong category"


class _Ration:
    """Lets a search take a thousandth of the time at most, after its first."""

    def __init__(self) -> None:
        self._next_ns = 0

    def is_due(self) -> bool:
        return time.monotonic_ns() >= self._next_ns

    def spend(self, cost_ns: int) -> None:
        self._next_ns = time.monotonic_ns() + 1000 * cost_ns


class _Known:
    """A model or an optimizer that takes part in the capture. It is held weakly, as are its parameters."""

    def __init__(self, holder: object) -> None:
        self.holder = weakref.ref(holder)
        self.threads: set[int] = set()  # that use it
        self.own_tensors, self.graph = _Ration(), _Ration()


class Holders:
    """Looks at each model as it is called, at each optimizer as it steps, and at the graph before backward.

    Other tensors from before the capture are none of its business, and are not counted.
    """

    def __init__(self, recorder: Any, undo: Undo, problems: list[str]) -> None:
        self._recorder, self._problems = recorder, problems
        self._known: dict[int, _Known] = {}
        self._threads: dict[int, int] = {}  # for each, the first graph node that it made in the capture
        self._graph, self._gradients = _Ration(), _Ration()
        self._awaits_backward = False
        self._failures = recorder.count_failures()
        self._kinds: set[type] = set()
        undo.callback(recorder.unwatch_models)
        recorder.watch_models(self._before_model, self._after_model)
        attempt(_LOSS, problems, holders.watch_backward, undo, self._before_backward, self._after_backward)
        attempt(_LOSS, problems, holders.watch_optimizers, undo, self._after_step)
        loss = "Shared, mapped and NumPy memory may be missing"
        attempt(loss, problems, watch_foreign_memory, recorder, undo, Role.UNKNOWN, Role.JUST_MADE)

    def finish(self) -> None:
        self._search(_Ration(), self._finish)

    def float32_shares(self) -> dict[str, float]:
        roles = {"parameters": Role.PARAMETER, "activations": Role.SAVED}
        return {name: self._recorder.float32_share(role) for name, role in roles.items()}

    def _search(self, ration: _Ration, search: Callable[..., None], *args: Any) -> None:
        if ration.is_due() and not holders.is_in_backward():
            began = time.thread_time_ns()
            with holders.unobserved():
                attempt(_LOSS, self._problems, search, *args)
            ration.spend(time.thread_time_ns() - began)

    def _entry(self, holder: Module | Optimizer) -> _Known:
        if (known := self._known.get(id(holder))) is None or known.holder() is not holder:
            known = self._known[id(holder)] = _Known(holder)
            self._kinds.add(Module if isinstance(holder, Module) else Optimizer)
        known.threads.add(threading.get_ident())
        return known

    def _note_thread(self) -> None:
        if threading.get_ident() not in self._threads:
            self._threads[threading.get_ident()] = (
                attempt(_LOSS, self._problems, holders.next_node_number) or 0
            )

    @never_compiled
    def _before_model(self, model: Module, given: tuple[object, ...]) -> None:
        if not holders.is_in_backward():  # where checkpointing calls layers as if they were models
            self._note_thread()
            self._recorder.label(given, Role.INPUT)
            self._search(self._entry(model).own_tensors, self._label, model)

    @never_compiled
    def _after_model(self, model: Module, result: object) -> None:
        if torch.is_grad_enabled() and not holders.is_in_backward():
            self._awaits_backward = True
            self._search(self._entry(model).graph, self._label_graph, result)
        if result is None and self._failures != self._recorder.count_failures():
            self.finish()

    def _before_backward(self, results: object) -> None:
        self._note_thread()
        self._search(self._graph, self._label_graph, results)

    def _after_backward(self) -> None:
        self._awaits_backward = False
        self._search(self._gradients, self._label_all)

    def _after_step(self, optimizer: Optimizer) -> None:
        self._search(self._entry(optimizer).own_tensors, self._label, optimizer)
        self._recorder.note_process_memory()

    def _finish(self) -> None:
        """At the stop, and when memory has run out. Some holders may not have shown themselves by then."""
        self._failures = self._recorder.count_failures()
        if len(self._kinds) == 1:
            self._find_partners()
        self._label_all()
        # The graph of another thread may be changing.
        if self._awaits_backward and list(self._threads) == [threading.get_ident()]:
            tensors = self._recorder.instances_of(torch.Tensor)
            self._label_graph(holders.computed_since(tensors, *self._threads.values()))

    def _find_partners(self) -> None:
        """Finds the optimizers of the known models, or the models of the known optimizers."""
        known = [each for holder in self._of_this_thread() for each in _parameters(holder)]
        trained = {id(each) for each in known if each is not None and each.requires_grad}
        wanted = Optimizer if Module in self._kinds else Module
        found = self._recorder.instances_of(wanted) if trained else []
        if wanted is Module:
            inner = {id(child) for module in found for child in vars(module).get("_modules", {}).values()}
            found = [module for module in found if id(module) not in inner]
        for holder in found:
            if not trained.isdisjoint(map(id, _parameters(holder))):
                self._entry(holder)

    def _of_this_thread(self) -> list[Any]:
        """No other holder is looked at, since its own thread may be freeing its tensors."""
        found = []
        for key, known in self._known.copy().items():
            if (holder := known.holder()) is None:
                self._known.pop(key, None)
            elif threading.get_ident() in known.threads:
                found.append(holder)
        return found

    def _label_all(self) -> None:
        for holder in self._of_this_thread():
            self._label(holder)

    def _label(self, holder: Module | Optimizer) -> None:
        if isinstance(holder, Module):
            parameters, others = holders.parameters_and_buffers(holder)
        else:
            parameters = _parameters(holder)
            states = list(vars(holder).get("state", {}).values())
            others = [value for state in states if isinstance(state, dict) for value in state.values()]
        label = self._recorder.label
        label(holders.with_inner_tensors(parameters), Role.PARAMETER)
        if self._entry(holder).threads == {threading.get_ident()}:
            label(parameters, Role.GRADIENT)
        label(
            holders.with_inner_tensors(others), Role.BUFFER if isinstance(holder, Module) else Role.OPTIMIZER
        )

    def _label_graph(self, results: Any) -> None:
        self._recorder.label(holders.saved_for_backward(holders.tensors_in(results)), Role.SAVED)


def _parameters(holder: Module | Optimizer) -> list[Any]:
    if isinstance(holder, Module):
        return holders.parameters_and_buffers(holder)[0]
    return [each for group in vars(holder).get("param_groups", ()) for each in group["params"]]
