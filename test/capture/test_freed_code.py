"""New code, and new names, at the address of ones that were freed."""

import gc
import time

import torch
from support import values
from torch import nn

import torch_ext

X = torch.ones(1)


def function_of(source, file, **scope):
    """Nothing else refers to it, so its code is freed with it."""
    exec(compile(source, file, "exec"), scope)
    return scope.pop("work")


def test_samples_name_the_code_that_runs():
    source = "def work():\n    end = clock() + 0.06\n    while clock() < end: pass\n"
    files, addresses = [f"cell{number}.py" for number in range(8)], set()
    with torch_ext.profile(with_python=True) as prof:
        for file in files:
            work = function_of(source, file, clock=time.thread_time)
            addresses.add(id(work.__code__))
            with torch_ext.annotate(file):
                work()
            del work
    assert len(addresses) < len(files), "no address was used again, so this tests nothing"
    events = prof.events.to_pylist()
    for span in (row for row in events if row["kind"] == "annotation"):
        inside = [row for row in events if 0 <= row["start_ns"] - span["start_ns"] < span["duration_ns"]]
        longest = max(
            (row for row in inside if "): work" in (row["stack"] or "")), key=lambda row: row["duration_ns"]
        )
        assert longest["stack"].rpartition("\n")[2].startswith(span["name"])


def test_stacks_have_the_lines_of_a_function_that_is_defined_again():
    with torch_ext.profile(with_stack=True) as prof:
        for blank in range(20):
            function_of("def work():\n" + "\n" * blank + "    x.sin()\n", "cell.py", x=X)()
    assert values(prof, "line", name="aten::sin") == [f"cell.py({2 + blank}): work" for blank in range(20)]


def test_a_line_that_called_a_stray_module_is_forgotten_with_its_code():
    class Model(nn.Module):
        def forward(self, call, is_child):
            layer = nn.Tanh()
            other = nn.Module()
            (self if is_child else other).late = layer
            return call(layer)

    model = Model()
    with torch_ext.profile() as prof:
        for is_child in (False, True) * 10:
            model(function_of("def work(layer): return layer(x)", "cell.py", x=X), is_child)
    assert values(prof, "module", name="aten::tanh") == ["Tanh", "Model.late"] * 10


def test_an_op_that_is_removed_gives_its_name_to_no_other():
    names = [f"made_for_a_test_{number:02}" for number in range(20)]
    with torch_ext.profile() as prof:
        for name in names:
            library = torch.library.Library("aten", "FRAGMENT")
            library.define(f"{name}(Tensor x) -> ()")
            library.impl(name, lambda x: None, "CPU")
            getattr(torch.ops.aten, name)(X)
            library._destroy()
            gc.collect(0)
    assert [name for name in values(prof, "name") if "made_for" in name] == [
        f"aten::{name}" for name in names
    ]
