"""The spool shares its process and its disk with the job, and must not harm either."""

import subprocess
import sys

from support import totals

import torch_ext


def test_after_the_job_closes_our_descriptors_its_own_files_are_left_alone(run_python):
    result = run_python("""
        import gc, os, torch, torch_ext
        x = torch.ones(1)
        with torch_ext.profile(spool="run.spool") as prof:
            os.closerange(3, 256)  # as daemonizing code does
            files = [open(f"data{number}", "w+b", buffering=0) for number in range(16)]
            for _ in range(20_000):
                x.t()
        print(prof.events["name"].to_pylist().count("aten::t"), *prof.metadata["notes"])
        del prof
        gc.collect()
        print({(file.write(b"mine"), os.path.getsize(file.name)) for file in files})
    """)
    note, sizes = result.stdout.splitlines()
    assert note.startswith("20000 ") and "the job closed its file" in note
    assert sizes == "{(4, 4)}"


def test_the_profile_is_saved_when_the_script_removes_the_output_folder(tmp_path):
    (tmp_path / "job.py").write_text("import shutil, torch\nshutil.rmtree('out')\ntorch.ones(3).cos()")
    (tmp_path / "out" / "deep").mkdir(parents=True)
    words = ["run", "-o", "out/deep/job.parquet", "--html", "out/job.html", "job.py"]
    subprocess.run([sys.executable, "-m", "torch_ext", *words], cwd=tmp_path, check=True)
    assert totals(torch_ext.load(tmp_path / "out/deep/job.parquet"))["aten::cos"]["calls"] == 1
    assert "aten::cos" in (tmp_path / "out/job.html").read_text()
