"""Finds each module's path, once. csrc/probes/modules.cpp sees the calls."""

import functools
import sys
import threading
import weakref
from collections.abc import Iterator
from types import FrameType
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import torch
from torch.nn import Module

from ..events import schema
from ..events.columns import put, text
from ..formats.spool.raw import Raw
from .compilation import never_compiled


class _Entry(NamedTuple):  # the probe reads the first two fields
    path: str
    is_script: bool
    module: "weakref.ref[Module]"


class _EarlierCall:
    """A call of a module that was under way when the capture started."""

    def __init__(self, thread: int, path: str) -> None:
        self.thread, self.path = thread, path
        self.end_ticks: int | None = None

    def row(self, raw: Raw, capture_ns: int) -> dict[str, object]:
        end = capture_ns + 1 if self.end_ticks is None else int(raw.to_ns(self.end_ticks))
        times = {
            "start_ns": 0,
            "duration_ns": min(end, capture_ns),
            "unfinished": end > capture_ns,
            "cut": True,
        }
        return {"kind": "module", "name": self.path, "module": self.path, "thread": self.thread, **times}


class _Watch:
    """Left among a frame's variables, and so freed when that frame returns."""

    def __init__(self, recorder: Any, call: _EarlierCall) -> None:
        self._ticks, self._call = recorder.ticks, call

    @never_compiled
    def __del__(self) -> None:
        self._call.end_ticks = self._ticks()


class ModulePaths:
    """Names the modules that one capture sees. It holds them weakly."""

    def __init__(self, recorder: Any) -> None:
        self._recorder = recorder
        self._known: dict[int, _Entry] = {}
        self._roots: weakref.WeakValueDictionary[str, Module] = weakref.WeakValueDictionary()
        self._renamed: dict[str, str] = {}
        self._scripted: set[str] = set()
        self._earlier = list(self._calls_under_way())
        self._hooks_subclasses = "__init_subclass__" not in vars(Module)
        if self._hooks_subclasses:  # classes are often imported or made in the middle of a capture

            def watch_subclass(cls: type[Module], /, **kwargs: Any) -> None:
                recorder.watch_module_class(cls)
                super(Module, cls).__init_subclass__(**kwargs)

            Module.__init_subclass__ = classmethod(watch_subclass)  # type: ignore[method-assign, assignment]
        recorder.watch_modules(Module, self._known, self._resolve)

    def close(self) -> None:
        if self._hooks_subclasses:
            del Module.__init_subclass__
        self._known.clear()

    def complete(self, rows: pa.Table, raw: Raw, duration_ns: int, rank: int) -> pa.Table:
        """Adds the calls that began before the capture, and gives each module its final path."""
        if self._earlier:
            earlier = [call.row(raw, duration_ns) | {"rank": rank} for call in self._earlier]
            rows = schema.concatenate(schema.conform(pa.Table.from_pylist(earlier)), schema.conform(rows))
        if self._renamed or self._scripted:
            rows = schema.conform(rows)
            module = text(rows, "module").map(self._final_path)
            calls = np.flatnonzero(text(rows, "kind").among("module") & (module.codes >= 0))
            rows = put(rows, module=module, name=text(rows, "name").overlaid(calls, module.take(calls)))
        return rows

    def _final_path(self, path: str) -> str:
        path = restore_containers(path, self._scripted)
        for _ in self._renamed:  # bounded, should renamings form a circle
            if path not in self._renamed:
                break
            path = self._renamed[path]
        return path

    @never_compiled
    def _resolve(self, module: Module) -> _Entry | None:
        return self._entry(module, sys._getframe(1))

    def _entry(self, module: Module, frame: FrameType | None) -> _Entry | None:
        if id(module) not in self._known:
            try:
                self._name_tree(self._root_of(module, frame))
            except Exception:  # such as one called before its __init__ ran: its own call will say so
                return None
        return self._known.get(id(module))

    def _root_of(self, module: Module, frame: FrameType | None) -> Module:
        """The outermost module that holds this one and has a method running, such as forward or generate."""
        for owner, _ in self._running(frame):
            if any(member is module for member in Module.modules(owner)):
                return owner
        return module

    def _running(self, frame: FrameType | None) -> list[tuple[Module, FrameType]]:
        found = []
        while frame is not None:
            owner = self._recorder.self_of(frame)
            if issubclass(type(owner), Module) and "_modules" in vars(owner):
                found.append((owner, frame))
            frame = frame.f_back
        return found[::-1]

    def _name_tree(self, root: Module) -> None:
        members = list(Module.named_modules(root))
        if id(root) in self._known:  # it has gained a child
            prefix = self._known[id(root)].path
        else:
            prefix = self._name_root(root, {id(member) for _, member in members})
        inner_roots = {
            name for name, other in self._roots.items() if other is not root and id(other) in self._known
        }
        inner_roots &= {self._known[id(member)].path for _, member in members if id(member) in self._known}
        for name, member in members:
            path = f"{prefix}.{name}" if name else prefix
            path = path.encode(errors="backslashreplace").decode()
            if (old := self._known.get(id(member))) is not None:
                if old.path.partition(".")[0] not in inner_roots:
                    continue  # shared with another model, which named it first
                self._renamed[old.path] = path  # called alone before the model that holds it was seen
            forget = functools.partial(self._known.pop, id(member))
            is_script = isinstance(member, torch.jit.ScriptModule)
            if is_script:
                self._scripted.add(path)
            self._known[id(member)] = _Entry(path, is_script, weakref.ref(member, forget))

    def _name_root(self, root: Module, members: set[int]) -> str:
        """Its class's name, with a number if another live model, or a renamed one, has that."""
        original = getattr(root, "original_name", "") if isinstance(root, torch.jit.ScriptModule) else ""
        plain = original or type(root).__name__
        name, number = plain, 1
        while name in self._roots or name in self._renamed:
            number += 1
            name = f"{plain}#{number}"
        self._roots[name] = root
        return name

    def _calls_under_way(self) -> Iterator[_EarlierCall]:
        threads = {thread.ident: thread.native_id for thread in threading.enumerate()}
        running = {ident: self._running(frame) for ident, frame in sys._current_frames().items()}
        for ident, calls in running.items():
            for module, frame in calls:
                if frame.f_code is not Module._call_impl.__code__ or not threads.get(ident):
                    continue
                if (entry := self._entry(module, frame)) is not None:
                    call = _EarlierCall(threads[ident] or 0, entry.path)
                    frame.f_locals[f"_torch_ext_watch_{id(self)}"] = _Watch(self._recorder, call)
                    yield call


def restore_containers(path: str, scripted: set[str]) -> str:
    """TorchScript names only the modules that it calls: ``Net.0`` for ``Net.blocks.0``.

    Where that could be either of two containers, it becomes ``Net.decoder|encoder.0``.
    """
    known, parts = path, []
    while known and known not in scripted:
        known, _, part = known.rpartition(".")
        parts.append(part)
    candidates = [known]
    for part in reversed(parts if known else []):
        prefixes = tuple(f"{candidate}." for candidate in candidates)
        below = [other for other in scripted if other.startswith(prefixes) and other.endswith(f".{part}")]
        nearest = min((other.count(".") for other in below), default=0)
        candidates = sorted(other for other in below if other.count(".") == nearest)
    levels = zip(*(candidate.split(".") for candidate in candidates), strict=True)
    return ".".join("|".join(dict.fromkeys(level)) for level in levels) or path
