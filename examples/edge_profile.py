"""Finds the slow layer of an exported model: python examples/edge_profile.py [lite|executorch]"""

import argparse
import io

import torch
from torch import nn
from torch.jit._script import script  # torch.jit.script, which torch 2.16 has only under this name
from torch.jit.mobile import _load_for_lite_interpreter

from torch_ext import Profile, edge


class Classifier(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.stem = nn.Conv2d(3, 32, 3, stride=2)
        self.body = nn.Sequential(nn.Conv2d(32, 64, 5), nn.ReLU())
        self.head = nn.Linear(64, 10)

    def forward(self, image: torch.Tensor) -> torch.Tensor:
        features = self.body(self.stem(image))
        running = torch.cumsum(features, 3)  # XNNPACK lacks this op, so the program is split around it
        return self.head(running.mean((2, 3)))


def in_the_lite_interpreter(model: nn.Module, image: torch.Tensor) -> Profile:
    saved = script(model)._save_to_buffer_for_lite_interpreter(_save_mobile_debug_info=True)
    module = _load_for_lite_interpreter(io.BytesIO(saved))
    module(image)
    with edge.profile(module, with_stack=True, with_flops=True) as prof:
        for _ in range(10):
            module(image)
    return prof


def in_executorch(model: nn.Module, image: torch.Tensor) -> Profile:
    from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
    from executorch.exir import to_edge_transform_and_lower

    program = to_edge_transform_and_lower(
        torch.export.export(model, (image,)), partitioner=[XnnpackPartitioner()], generate_etrecord=True
    ).to_executorch()
    return edge.profile_program(program, (image,), program.get_etrecord())


if __name__ == "__main__":
    runtimes = {"lite": in_the_lite_interpreter, "executorch": in_executorch}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runtime", nargs="?", choices=runtimes, default="lite")
    profile = runtimes[parser.parse_args().runtime](Classifier().eval(), torch.randn(1, 3, 96, 96))
    for view in ("op", "module", "line"):
        print(profile.table(by=view), end="\n\n")
