"""The calls that give a tensor CPU memory which torch's allocator did not make."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from .compiler import never_compiled
from .patching import Undo, require

_VIEWING = ("from_numpy", "frombuffer", "as_tensor", "asarray")
_MAPPING = (
    "from_file",
    "_new_shared_fd_cpu",
    "_new_shared_filename_cpu",
    "_new_using_fd_cpu",
    "_new_using_filename_cpu",
)
_SHARING = ("_share_fd_cpu_", "_share_filename_cpu_")


def watch_foreign_memory(recorder: Any, undo: Undo, viewed: int, made: int) -> None:
    """The recorder follows what these calls give, from now until it is freed.

    The two numbers are the roles of memory that was there already, and of memory that is new.
    The built-in functions stay the same objects, since programs import them by name and torch.compile knows
    them by identity.
    """
    functions: Any = torch._C._VariableFunctions
    makers = [(getattr(functions, name), viewed) for name in _VIEWING]
    makers += [(getattr(torch.UntypedStorage, name), made) for name in _MAPPING]
    undo.callback(recorder.unwatch_foreign_makers)
    for maker, role in [*makers, (functions.from_file, made)]:
        require(recorder.watch_foreign_maker(maker, role), "each call of a built-in function can be seen")
    for name in _SHARING:
        undo.patch(torch.UntypedStorage, name, _sharing(recorder, made, getattr(torch.UntypedStorage, name)))
    from_dlpack = torch._C._from_dlpack

    @never_compiled
    def follow_dlpack(capsule: Any) -> torch.Tensor:
        tensor = from_dlpack(capsule)
        recorder.follow_foreign(tensor, viewed, 0)
        return tensor

    undo.patch(torch._C, "_from_dlpack", follow_dlpack)


def _sharing(recorder: Any, role: int, share: Callable[..., Any]) -> Callable[..., Any]:
    @never_compiled
    @functools.wraps(share)
    def follow_sharing(self: torch.UntypedStorage, *args: Any, **options: Any) -> Any:
        # The new block counts from before the call, in which the old one is copied to it and then freed.
        was_shared, since_ticks = self.is_shared(), recorder.ticks()
        handle = share(self, *args, **options)
        if not was_shared:
            recorder.follow_foreign(self, role, since_ticks)
        return handle

    return follow_sharing
