"""Fuzzes one reader with atheris. Usage: run.py spool|traces|requests SECONDS.

An input that fails is written to the working directory as crash-*.
"""

import importlib
import sys
import tempfile
import warnings
from pathlib import Path

import atheris

if __name__ == "__main__":
    reader, seconds = sys.argv[1:]
    warnings.simplefilter("ignore")
    with atheris.instrument_imports(include=["torch_ext"]):
        target = importlib.import_module(f"fuzz_{reader}")
        seeds = target.seeds()
        for seed in seeds:  # also imports what the reader loads lazily
            target.check(seed)
    with tempfile.TemporaryDirectory() as corpus:
        for number, seed in enumerate(seeds):
            Path(corpus, str(number)).write_bytes(seed)
        options = [f"-max_total_time={seconds}", "-timeout=20", "-rss_limit_mb=4096", "-verbosity=0"]
        atheris.Setup([sys.argv[0], corpus, *options], target.check)
        atheris.Fuzz()
