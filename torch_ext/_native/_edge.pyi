from typing import Any

# File, line, function, and for traced code the Python stack that the tracer saw.
_Frame = tuple[str, int, str, str]

def has_debug_info(module: Any, /) -> bool: ...

class Session:
    def __init__(
        self,
        module: Any,
        record_shapes: bool,
        profile_memory: bool,
        with_stack: bool,
        with_flops: bool,
        with_modules: bool,
    ) -> None: ...
    def stop(self) -> tuple[Any, list[str], dict[int, tuple[str, list[_Frame]]], list[str]]:
        """The rows, their texts, the hierarchy and stack of each debug handle, and the method of each run."""
