"""Says what a file that is not a trace seems to be."""

import json
import re

GZIP = rb"\x1f\x8b"
ZSTD = rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18"  # a frame, or a skippable one such as pzstd begins with

_SIGNATURES = (
    (rb"PK\x03\x04.*(data\.pkl|bytecode\.pkl)", "a PyTorch checkpoint or model"),
    (rb"PK\x03\x04", "a zip archive. Unpack it first"),
    (rb"\x80[\x02-\x05].*(segments|device_traces)", "a CUDA memory snapshot"),
    (rb"\x80[\x02-\x05]", "a pickle"),
    (rb"PAR1", "a Parquet file. Unpack it first"),
    (rb"TXSPOOL", "a spool. Unpack it first"),
    (GZIP, "gzipped again. Unpack it first"),
    (rb"BZh\d", "a bzip2 file. Unpack it first"),
    (rb"\xfd7zXZ", "an xz file. Unpack it first"),
    (ZSTD, "a zstd file. Unpack it first"),
    (rb".{257}ustar", "a tar archive. Unpack it first"),
    (rb".{4,8}ED\d\d", "an ExecuTorch ETDump, which torch_ext.edge.load_etdump opens"),
    (rb".{4}ET\d\d", "an ExecuTorch program"),
    (rb"SQLite format 3", "an SQLite database"),
    (rb"NVIDIA Tegra Profiler", "an Nsight Systems report"),
    (rb"\x89PNG|\xff\xd8\xff|GIF8", "an image"),
    (rb"%PDF", "a PDF document"),
    (rb".{12,40}brain\.Event", "a TensorBoard event file"),
    (rb"\n.{1,16}/(host|device):", "an XSpace file, which XProf opens"),
    (rb".{3}\0{5}\{\"", "a safetensors file"),
    (rb"version https://git-lfs", "a Git LFS pointer. Run git lfs pull"),
)
_TEXT_SIGNATURES = (
    (r"\s*\Z", "empty"),
    (
        r'\s*\{.*"nodes"\s*:.*"(rf_id|ctrl_deps|op_schema)"',
        "a PyTorch execution trace: a graph, with no times",
    ),
    (
        r'\s*\{\s*"(schemaVersion|deviceProperties|distributedInfo)"',
        "a trace that ends before its first event",
    ),
    (r'\s*\{.*"nbformat"|\s*\{\s*"cells"', "a Jupyter notebook"),
    (r"\s*\{", 'JSON with no "traceEvents" list'),
    (r'\s*\[\s*([\[{"\]\d-]|true|false|null)', "a JSON array of something other than trace events"),
    (r"(?i)\s*<(!doctype html|html)", "an HTML page"),
    (r"\s*<", "XML"),
    (r"[^\n]*;[^\n]* \d+\r?\n", "folded stacks, which have no timeline"),
    (r"(#!.*python|(.*\n)?(import \w|from [\w.]+ import ))", "a Python script. `torch-ext run` profiles one"),
    (r"[^\x00-\x08\ufffd]*.?\Z", "plain text"),
)


def identify(head: bytes) -> str:
    """From the first bytes of a file, the end of a sentence such as "It seems to be ..."."""
    head = head[:4096]
    text = head.decode(json.detect_encoding(head), errors="replace")
    for signature, what in _SIGNATURES:
        if re.match(signature, head, re.DOTALL):
            return what
    matches = (what for pattern, what in _TEXT_SIGNATURES if re.match(pattern, text, re.DOTALL))
    return next(matches, "binary data of an unknown kind")
