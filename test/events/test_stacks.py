"""Whose code a frame is, whatever the user's folders are called."""

import pytest

import torch_ext
from torch_ext.events.stacks import users_frame, without_folders
from torch_ext.formats.snapshot.frames import Stacks

PACKAGES = "/env/lib/python3.12/site-packages"
LINEAR = f"{PACKAGES}/torch/nn/modules/linear.py(3): forward"


@pytest.mark.parametrize(
    "frame",
    [
        "/home/me/torch/train.py(5): f",
        "/home/me/project/torch/nn/model.py(5): f",
        "torch/train.py(5): f",
        "torch-demo.py(5): f",
        "torch.old/train.py(5): f",
        "/home/me/lib/python3/train.py(5): f",
        "/home/me/lib/python3.12/train.py(5): f",
        "/home/me/torch_ext/debug.py(5): f",
        "/home/me/torch_ext/mps/train.py(5): f",
        "/home/me/torch_ext/profiler-demo/train.py(5): f",
        "/home/me/project/bin/train(5): <module>",
        "/env/bin/train(5): <module>",
    ],
)
def test_the_users_frames(frame):
    assert users_frame(f"main.py(1): main\n{frame}\n{LINEAR}") == frame
    assert users_frame(f"{frame}\n{LINEAR}") == users_frame(frame) == frame


@pytest.mark.parametrize(
    "frames",
    [
        f"{PACKAGES}/torch_ext/capture/since_renamed.py(1): f",
        "/src/torch_ext/capture/modules.py(1): f",
        "/usr/lib64/python3.13t/json/decoder.py(1): f",
        "torch/nn/modules/linear.py(3): forward\ntorch/functional.py(1): einsum",
        "torch\\nn\\functional.py(3): relu",
        "/src/torch/nn/modules/module.py(1): _call_impl\n/src/torch/nn/modules/linear.py(3): forward",
    ],
)
def test_frames_that_are_not_the_users(frames):
    assert users_frame(f"main.py(1): main\n{frames}") == "main.py(1): main"


def test_a_folder_that_only_ends_as_a_known_one_does():
    assert without_folders("/home/me/my-packages/a/train.py(5): f") == "train.py(5): f"
    for file in ("/home/me/pytorch/optim/loop.py", "/home/me/torch/utils/data/mine.py"):
        assert Stacks().of({"frames": [{"filename": file, "name": "f", "line": 1}]})[1] is None


def test_slow_python_in_a_model_in_a_folder_named_torch(tmp_path):
    source = (
        "import time, torch\n"
        "class Slow(torch.nn.Module):\n"
        "    def forward(self, x):\n"
        "        time.sleep(0.05)\n"
        "        return x + 1\n"
    )
    names, path = {}, f"{tmp_path}/torch/train.py"
    exec(compile(source, path, "exec"), names)
    model = names["Slow"]()
    with torch_ext.profile(with_python=True) as prof:
        for _ in range(8):
            model(names["torch"].ones(1))
    assert f"{path}(4): forward" in [own.line for own in prof.findings() if own.kind == "slow_python"]
