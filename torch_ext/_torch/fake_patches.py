"""Lets an ordinary training script run on fake tensors: it may move its model, log and load data."""

import copy
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch._subclasses.fake_tensor import FakeTensor
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.utils.data import DataLoader
from torch.utils.weak import WeakIdKeyDictionary

from .fake_values import for_real, has_values, is_known, value_of
from .fakes import Listener, fake_parameter, needs_values, refuse_older_tensor, unrecorded
from .patching import Undo


class Unknown:
    """What ``.item()`` gives. It can be printed and summed, as a loss is, but nothing may depend on it."""

    def __init__(self, listener: Listener) -> None:
        self._listener = listener

    def __repr__(self) -> str:
        return "?"

    def __format__(self, _: str) -> str:
        return "?"

    def _derive(self, *_: object) -> "Unknown":
        return self

    def _decide(self, *_: object, **__: object) -> NoReturn:
        raise needs_values(self._listener, "using the result of .item()")

    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __truediv__ = __rtruediv__ = _derive
    __pow__ = __rpow__ = __neg__ = __abs__ = __round__ = _derive
    __bool__ = __float__ = __int__ = __index__ = __array__ = __lt__ = __le__ = __gt__ = __ge__ = _decide
    __eq__ = __ne__ = _decide
    __hash__ = object.__hash__


class _UnknownFloat(Unknown, float):  # type: ignore[misc]
    """For a loss outside a forward pass. Code that logs it through C, as json and math do, reads 1."""

    def __new__(cls, _: Listener) -> "_UnknownFloat":
        return float.__new__(cls, 1.0)

    def __reduce__(self) -> tuple[Any, ...]:
        return float, (1.0,)

    __float__ = float.__float__  # type: ignore[assignment]


def patch_for_scripts(undo: Undo, listener: Listener) -> None:
    _patch_reading(undo, listener)
    _patch_moving(listener)
    _patch_loading(undo, listener)
    # It draws again until no value is out of range, which only real values can tell.
    listener.patch(torch.nn.init, "_no_grad_trunc_normal_", lambda tensor, *_, **__: tensor)
    undo.replace(torch.distributions.Distribution, "_validate_args", False)

    def refuse_ddp(*_: object, **__: object) -> NoReturn:
        raise listener.refuse(
            "DistributedDataParallel reads its tensors' memory",
            "Estimate the model without it, and add one more copy of the gradients",
        )

    listener.patch(torch.nn.parallel.DistributedDataParallel, "__init__", refuse_ddp)
    # It compares a mask's values, which changes only how the mask is passed on.
    listener.patch(
        torch.nn.modules.transformer, "_detect_is_causal_mask", lambda _, hint=None, *__: bool(hint)
    )


def _patch_reading(undo: Undo, listener: Listener) -> None:
    def reader(name: str, otherwise: Callable[..., Any]) -> None:
        def read(self: torch.Tensor, *args: Any, **options: Any) -> Any:
            with unrecorded():
                if not (is_known(self) or (has_values(self) and listener.allows_stand_in())):
                    return otherwise(self, *args)
                with for_real():
                    return getattr(value_of(self), name)(*args, **options)

        undo.patch(FakeTensor, name, read)

    def as_zeros(name: str) -> Callable[..., Any]:
        def read(self: torch.Tensor, *_: object) -> Any:
            """For a trainer that gathers predictions. Whole numbers in a list are more likely to be sizes."""
            if not ((self.is_floating_point() or name == "numpy") and listener.allows_stand_in()):
                raise needs_values(listener, f".{name}()")
            with for_real():
                return getattr(torch.zeros((), dtype=self.dtype, device="cpu").expand(self.shape), name)()

        return read

    def numpy_of_real(self: torch.Tensor, **options: Any) -> Any:
        """A copy, since a write to the array would change the tensor."""
        with unrecorded(), for_real():
            return numpy(self, **options).copy()

    def item(self: torch.Tensor) -> Unknown:
        if self.numel() != 1:
            raise RuntimeError(f"a Tensor with {self.numel()} elements cannot be converted to Scalar")
        return (
            _UnknownFloat(listener) if self.is_floating_point() and listener.may_log() else Unknown(listener)
        )

    reader("item", item)
    reader("__format__", lambda self, _: "?" if self.dim() == 0 else repr(self))
    reader("tolist", as_zeros("tolist"))
    reader("numpy", as_zeros("numpy"))
    numpy = torch.Tensor.numpy
    listener.patch(torch.Tensor, "numpy", numpy_of_real)


def _patch_moving(listener: Listener) -> None:
    move = torch.Tensor.to

    def to(self: torch.Tensor, *args: Any, **options: Any) -> torch.Tensor:
        places = [each for each in (*args[:1], options.get("device")) if isinstance(each, str | torch.device)]
        if any(str(place).startswith("mps") for place in places):
            listener.on_mps()
        return move(self, *args, **options)

    def swap(one: torch.Tensor, other: torch.Tensor) -> None:
        """Module.to() swaps fake parameters, which torch then refuses: its own cache refers to them."""
        if not (isinstance(one, FakeTensor) and isinstance(other, FakeTensor)):
            raise refuse_older_tensor(listener)
        one.__class__, other.__class__ = other.__class__, one.__class__
        one.__dict__, other.__dict__ = other.__dict__, one.__dict__
        torch._C._swap_tensor_impl(one, other)

    listener.patch(torch.Tensor, "to", to)
    listener.patch(torch.utils, "swap_tensors", swap)


def _patch_loading(undo: Undo, listener: Listener) -> None:
    iterate, faked = DataLoader._get_iterator, WeakIdKeyDictionary()

    def iterate_here(self: Any) -> Any:
        """A fake tensor cannot come from a worker process."""
        loader = copy.copy(self)
        vars(loader).update(num_workers=0, timeout=0, pin_memory=False)
        return iterate(loader)

    def make_fake(module: object, name: str, parameter: Any) -> Any:
        """A weight that was read from a file, or that a new model shares with an older one, is real."""
        is_faking = torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None
        if not is_faking or type(parameter) is not torch.nn.Parameter or parameter.is_meta:
            return None
        if parameter not in faked:  # a weight that is tied stays so
            faked[parameter] = fake_parameter(parameter)
        return faked[parameter]

    listener.patch(DataLoader, "_get_iterator", iterate_here)
    undo.callback(register_module_parameter_registration_hook(make_fake).remove)
