"""The class that a macOS build of torch has compiled in under ``torch.mps.Stream``."""

from typing import Any


def stream_base(native: Any) -> type:
    import torch

    class _MPSStreamBase(torch.Stream):
        def __new__(cls, *, stream_id: int | None = None) -> Any:
            mps = torch.accelerator.current_stream()
            if stream_id is None:
                stream_id = torch.Stream("mps").stream_id  # the next of the pool
            native.check_stream(stream_id)
            create: Any = super().__new__
            return create(cls, stream_id=stream_id, device_index=0, device_type=mps.device_type)

        def synchronize(self) -> None:
            native.synchronize_stream(self.stream_id)

    return _MPSStreamBase
