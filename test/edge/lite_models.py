"""The models in lite_files/. Those files hold this one's line numbers: after an edit, run make_lite_files.py.

A scripted file also holds the source of every Python function that it calls. So the scripted models use none
of torch's layers, and the files hold none of torch's source.
"""

import torch
from torch import nn

during_the_call = []


@torch.library.custom_op("edge_test::delegate", mutates_args=())
def delegate(x: torch.Tensor) -> torch.Tensor:
    for action in during_the_call:
        action()
    return x.clone()


class A(nn.Module):
    def my_new_method(self, x):
        return x * 3

    def forward_impl_(self, x, y):
        return self.my_new_method(x) + y

    def forward(self, x, y):
        y = y - 2
        return self.forward_impl_(x, y)


class B(nn.Module):
    def forward(self, x):
        return x + 2


class C(nn.Module):
    def __init__(self):
        super().__init__()
        self.A0 = A()
        self.B0 = B()

    def call_b(self, x):
        return self.B0.forward(x)

    def forward(self, x, y):
        return self.A0.forward(x, y) + self.call_b(x)


class Waiting(nn.Module):
    def forward(self, x, y):
        return x.sum() + torch.mm(x, y)  # the sum waits on the stack during the product


class Coder(nn.Module):
    def forward(self, x):
        return x + 1

    @torch.jit.export
    def encode(self, x):
        return x * 2


class Lowered(nn.Module):
    def forward(self, x):
        return torch.ops.edge_test.delegate(x)


class Host(nn.Module):
    def __init__(self):
        super().__init__()
        self.lowered = Lowered()

    def forward(self, x):
        return self.lowered(x)

    @torch.jit.export
    def taken_over(self, x):
        return x.sin()


class Convolution(nn.Module):
    def __init__(self, before, after):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(after, before, 3, 3))

    def forward(self, x):
        return torch.conv2d(x, self.weight, stride=2, padding=1)


class Vision(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = Convolution(3, 4)
        self.stages = nn.ModuleList([Convolution(4, 6), Convolution(6, 8)])
        self.classes = nn.Parameter(torch.ones(8, 10))

    def forward(self, x):
        x = self.stem(x)
        for stage in self.stages:
            x = stage(x.relu())
        return x.mean((2, 3)) @ self.classes


class Traced(nn.Module):
    """A traced file holds only the names of files and functions, so this one may use torch's layers."""

    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(4, 4), nn.ReLU())
        self.head = nn.Linear(4, 2)

    def forward(self, x):
        hidden = self.body(x)
        summed = torch.cumsum(hidden, 1)
        return self.head(summed)
