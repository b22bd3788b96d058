"""Where torch's insides are not as expected, the device loses one feature, and says so."""

import os
import subprocess
from pathlib import Path

import pytest
import torch

from torch_ext._torch import releases

pytestmark = pytest.mark.emulator

JOB = """
import warnings, torch, torch_ext.mps
{breakage}
with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    torch_ext.mps.emulate(memory="8MiB")
for warning in caught:
    print(warning.message)

model = torch.nn.Sequential(torch.nn.Conv2d(2, 2, 3), torch.nn.Flatten(), torch.nn.Linear(8, 2))
x, grads = torch.randn(3, 2, 4, 4), []
for device in ("cpu", "mps"):
    model.to(device).zero_grad()
    model(x.to(device)).square().sum().backward()
    grads.append([parameter.grad.cpu().clone() for parameter in model.parameters()])
torch.testing.assert_close(*grads)

before = torch.mps.current_allocated_memory()
result = torch.ones(1024, device="mps").cumsum(0)
assert torch.mps.current_allocated_memory() - before == 4096 and result[-1].item() == 1024
"""

BREAKAGES = {
    "a storage cannot be made": "del torch._C._DisableTorchDispatch",
    "no alias": "torch._C._construct_storage_from_data_pointer = lambda *_: torch.UntypedStorage(1)",
    "say that there is no device": "torch.backends.mps.is_built = lambda: False",
}
if releases.has_streams():
    BREAKAGES["Stream does not work"] = "import sys; sys.modules['torch.mps.streams'] = None"


@pytest.mark.parametrize("loss", BREAKAGES)
def test_a_private_name_that_has_changed(run_python, loss):
    (note,) = run_python(JOB.format(breakage=BREAKAGES[loss])).stdout.splitlines()
    assert loss in note


# The allocator has state, which it finds only if it is called on the right object.
ALLOCATOR = """
#include <c10/core/CPUAllocator.h>
namespace c10 {
struct KIND final : Allocator {
  Allocator* volatile inner = GetDefaultMobileCPUAllocator();
  DataPtr allocate(size_t bytes) override {
    if (inner != GetDefaultMobileCPUAllocator()) abort();
    void* data = aligned_alloc(64, bytes + 64 - bytes % 64);
    return {data, data, &free, kCPU};
  }
  DeleterFnPtr raw_deleter() const override { return &free; }
  void copy_data(void* to, const void* from, size_t bytes) const override { memcpy(to, from, bytes); }
};
Allocator* GetDefaultCPUAllocator() {
  static auto* allocator = new KIND;
  return allocator;
}
}
extern "C" void use() { c10::SetCPUAllocator(c10::GetDefaultCPUAllocator()); }
extern "C" void use_another() { c10::SetCPUAllocator(new c10::KIND); }
"""


@pytest.mark.parametrize(
    "kind, setter, notes",
    [
        ("DefaultCPUAllocator", "use", 0),
        ("NewAllocator", "use", 1),
        ("DefaultCPUAllocator", "use_another", 1),
    ],
    ids=["with state", "of another class", "not the one in use"],
)
def test_a_cpu_allocator_that_has_changed(run_python, tmp_path, kind, setter, notes):
    folder, library = Path(torch.__file__).parent, tmp_path / "allocator.so"
    flags = [f"-DKIND={kind}", f"-I{folder}/include", f"-L{folder}/lib", f"-Wl,-rpath,{folder}/lib", "-lc10"]
    command = ["c++", "-std=c++20", "-shared", "-fPIC", "-xc++", "-", *flags, "-o", library]
    subprocess.run(command, input=ALLOCATOR, text=True, check=True)
    job = JOB.format(breakage=f"import ctypes; ctypes.CDLL('{library}').{setter}()")
    printed = run_python(job, env={**os.environ, "LD_PRELOAD": str(library)}).stdout.splitlines()
    assert ["made in CPU memory and then copied" in note for note in printed] == [True] * notes
