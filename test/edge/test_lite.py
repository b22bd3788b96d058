import gc
import json
import re
import threading
import warnings
import zipfile
from collections import Counter

import pyarrow.compute as pc
import pytest
import torch
from edge import models
from edge.lite_models import A, B, C, Coder, Convolution, Traced, Vision
from edge.models import LITE_FILES, frame, load_lite, rows, saved_frame, script, to_lite
from expecttest import assert_expected_inline
from real_perfetto import Perfetto
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import torch_ext
from torch_ext import _native, edge

X = torch.ones(2, 3)


@pytest.fixture(scope="module")
def reference():
    return load_lite("C")


def test_the_saved_files_name_no_machines_folders():
    contents = []
    for path in LITE_FILES.iterdir():
        contents.append(path.read_bytes())
        if zipfile.is_zipfile(path):
            with zipfile.ZipFile(path) as archive:
                contents += map(archive.read, archive.namelist())
    names = {name.decode() for name in re.findall(rb"[\w./-]+\.py\b(?!\.)", b"\0".join(contents))}
    assert "test/edge/lite_models.py" in names
    assert [name for name in names if name.startswith("/")] == []


def test_the_reference_model_has_its_five_hierarchies(reference, tmp_path):
    with edge.profile(reference, tmp_path / "trace.json", with_stack=True, record_shapes=True) as prof:
        result = reference(X, X)
    assert torch.equal(result, C()(X, X))
    modules = prof.events["module"].drop_null().to_pylist()
    assert_expected_inline(
        "\n".join(modules),
        """\
top(C)::<unknown>.A0(A)::forward.aten::sub
top(C)::<unknown>.A0(A)::forward.SELF(A)::forward_impl_.SELF(A)::my_new_method.aten::mul
top(C)::<unknown>.A0(A)::forward.SELF(A)::forward_impl_.aten::add
top(C)::<unknown>.SELF(C)::call_b.B0(B)::forward.aten::add
top(C)::<unknown>.aten::add""",
    )
    arguments = [event["args"] for event in json.loads((tmp_path / "trace.json").read_text())["traceEvents"]]
    assert [args["Module Hierarchy"] for args in arguments if "Module Hierarchy" in args] == modules
    assert sum("Call stack" in args for args in arguments) == 5
    with Perfetto(tmp_path / "trace.json") as trace:
        assert not trace.problems()
        assert trace.query("select depth, count(*) from slice group by depth") == [(0, 1), (1, 5)]


def test_the_module_table_is_a_tree(reference):
    with edge.profile(reference) as prof:
        reference(X, X)
    lines = prof.table(by="module", sort_by="module").splitlines()[2:-1]
    assert_expected_inline(
        "\n".join(line[: line.index(" ", len(line) - len(line.lstrip()))] for line in lines),
        """\
top(C)::<unknown>
  A0(A)::forward
    SELF(A)::forward_impl_
      SELF(A)::my_new_method
        aten::mul
      aten::add
    aten::sub
  SELF(C)::call_b
    B0(B)::forward
      aten::add
  aten::add""",
    )
    assert prof.totals("module")["total_ns"][0].as_py() == sum(op["duration_ns"] for op in rows(prof))


@pytest.mark.parametrize(("with_modules", "with_stack"), [(False, False), (False, True), (True, False)])
def test_only_what_was_asked_for_is_filled(reference, with_modules, with_stack):
    with edge.profile(reference, with_modules=with_modules, with_stack=with_stack) as prof:
        reference(X, X)
    assert [(bool(op["module"]), bool(op["stack"])) for op in rows(prof)] == [(with_modules, with_stack)] * 5


def test_stacks_lead_to_the_python_source(reference):
    with edge.profile(reference, with_stack=True) as prof:
        reference(X, X)
    multiplication = rows(prof)[1]
    assert multiplication["stack"].split("\n") == [
        saved_frame(C.forward, "self.A0"),
        saved_frame(A.forward, "self.forward_impl_"),
        saved_frame(A.forward_impl_, "self.my_new_method"),
        saved_frame(A.my_new_method, "x * 3"),
    ]
    assert multiplication["line"] == saved_frame(A.my_new_method, "x * 3")


def test_a_traced_model_has_stacks_without_the_tracer():
    module = load_lite("Traced")
    with edge.profile(module, with_stack=True) as prof:
        module(torch.ones(3, 4))
    lines = [saved_frame(Traced.forward, text) for text in ("self.body", "self.body", "cumsum", "self.head")]
    assert [op["line"] for op in rows(prof)] == lines
    assert [op["stack"].split("\n")[0] for op in rows(prof)] == lines


@pytest.mark.parametrize(
    "options", [{}, {"record_shapes": True}, {"with_flops": True, "profile_memory": True}]
)
def test_no_op_counts_twice_and_each_call_is_a_step(reference, options):
    with edge.profile(reference, **options) as prof:
        for _ in range(3):
            reference(X + 1, X)
    totals = prof.totals().to_pylist()
    assert {row["name"]: row["calls"] for row in totals} == {"aten::add": 9, "aten::mul": 3, "aten::sub": 3}
    assert all(row["self_ns"] == row["total_ns"] > 0 for row in totals)
    assert Counter(op["step"] for op in rows(prof)) == {0: 5, 1: 5, 2: 5}


def test_shapes_are_those_of_the_op_and_not_of_the_value_stack():
    module = load_lite("Waiting")
    with edge.profile(module, with_flops=True) as prof:
        module(X, torch.ones(3, 5))
    product = rows(prof)[1]
    assert (product["shapes"], product["dtypes"]) == ("[[2, 3], [3, 5]]", '["float", "float"]')
    assert product["flops"] == 2 * 2 * 3 * 5
    assert prof.events.column_names == torch_ext.events.schema.SCHEMA.names


def test_a_saved_file_has_flops_and_memory_by_layer():
    module, image = load_lite("Vision"), torch.ones(1, 3, 32, 32)
    with edge.profile(module, with_flops=True, profile_memory=True, with_stack=True) as prof:
        module(image)
    with FlopCounterMode(display=False) as counter:
        Vision()(image)
    assert pc.sum(prof.totals()["flops"]).as_py() == counter.get_total_flops()
    convolutions = [op for op in rows(prof) if op["name"] == "aten::conv2d"]
    assert [op["module"] for op in convolutions] == [
        f"top(Vision)::<unknown>.{name}(Convolution)::forward.aten::conv2d" for name in ("stem", "0", "1")
    ]
    assert {op["line"] for op in convolutions} == {saved_frame(Convolution.forward, "conv2d")}
    allocated = {(block["module"], block["bytes"]) for block in rows(prof, "memory")}
    for op, numbers in zip(convolutions, (4 * 16 * 16, 6 * 8 * 8, 8 * 4 * 4), strict=True):
        assert (op["module"], 4 * numbers) in allocated


def test_a_resnet_that_this_torch_saved_agrees_with_torch(tmp_path):
    model, image = models.ResNet().eval(), torch.ones(1, 3, 64, 64)
    module = to_lite(model)
    with edge.profile(module, with_flops=True, profile_memory=True, with_stack=True) as prof:
        module(image)
    with FlopCounterMode(display=False) as counter:
        model(image)
    convolutions = [op for op in rows(prof) if op["name"] == "aten::conv2d"]
    assert pc.sum(prof.totals()["flops"]).as_py() == counter.get_total_flops()
    named = [name for name, layer in model.named_modules() if isinstance(layer, nn.Conv2d)]
    paths = [[part.partition("(")[0] for part in op["module"].split(".")[1:-2]] for op in convolutions]
    assert [".".join(path) for path in paths] == named
    assert convolutions[1]["line"] == frame(models.Block.forward, "self.conv1")
    first_output = 64 * 32 * 32 * 4
    assert first_output in [
        m["bytes"] for m in rows(prof, "memory") if m["module"] == convolutions[0]["module"]
    ]
    assert prof.peak_memory()["cpu"] >= 2 * first_output
    prof.save(tmp_path / "saved.parquet")
    assert torch_ext.load(tmp_path / "saved.parquet").table(by="module") == prof.table(by="module")


def test_each_handle_is_looked_up_once(reference):
    session = _native.load("edge").Session(reference._c, False, False, True, False, True)
    for _ in range(50):
        reference(X, X)
    _, _, symbols, methods = session.stop()
    assert (len(symbols), methods) == (5, ["forward"] * 50)


def test_another_method_and_an_annotation():
    module = load_lite("Coder")
    with edge.profile(module, with_stack=True) as prof, torch.profiler.record_function("request"):
        module.run_method("encode", X)
    assert [(row["name"], row["parent"]) for row in prof.events.to_pylist()] == [
        ("request", None),
        ("ProfilerStep#0", 0),
        ("aten::mul", 1),
    ]
    assert rows(prof)[0]["stack"] == saved_frame(Coder.encode, "x * 2")


def test_a_second_model_is_not_given_the_names_of_the_first(reference):
    twin, other = load_lite("C"), load_lite("B")
    with edge.profile(twin, with_stack=True) as prof:
        other(X)
        twin(X, X)
    assert [op["module"] is not None for op in rows(prof)] == [False] + [True] * 5
    # Two loads of one file have the very same handles.
    saved = (LITE_FILES / "C.ptl").read_bytes()
    first, second = (torch._C._load_for_lite_interpreter_from_buffer(saved, None) for _ in range(2))
    for profiled, named in ((first, [True] * 5 + [False] * 5), (second, [False] * 5 + [True] * 5)):
        with edge.profile(profiled, with_stack=True) as prof:
            first.forward((X, X))
            second.forward((X, X))
        assert [op["module"] is not None for op in rows(prof)] == named
        assert [op["stack"] is not None for op in rows(prof)] == named
        assert "another model ran in the block (5)" in prof.table()


@pytest.mark.parametrize("name", ["C_without_debug_info", "C_as_flatbuffer"])
def test_a_model_without_debug_info_gives_times_and_one_warning(name):
    module = load_lite(name)
    with pytest.warns(RuntimeWarning) as caught, edge.profile(module, with_stack=True) as prof:
        module(X, X)
        module(X, X)
    assert [warning.filename for warning in caught] == [__file__]
    assert "_save_mobile_debug_info=True" in str(caught[0].message)
    assert [(op["module"], op["stack"], op["duration_ns"] > 0) for op in rows(prof)] == [
        (None, None, True)
    ] * 10
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        with edge.profile(module, with_modules=False):
            module(X, X)


def test_the_profiler_keeps_the_module_alive():
    module = load_lite("C")
    with edge.profile(module) as prof:
        module(X, X)
        del module
        gc.collect()
    assert rows(prof)[-1]["module"] == "top(C)::<unknown>.aten::add"


def test_user_callbacks_see_the_names_and_shape_the_trace(reference, tmp_path):
    def only_b(events):
        return events.filter(pc.match_substring(events["module"].cast("string"), "B0(B)"))

    with edge.profile(reference, tmp_path / "trace.json", with_stack=True, post_process=[only_b]) as prof:
        reference(X, X)
    assert prof.events["line"].to_pylist() == [saved_frame(B.forward, "x + 2")]
    assert (tmp_path / "trace.json").read_text().count("Module Hierarchy") == 1


def test_an_error_in_the_model_passes_through_and_the_events_are_kept(reference, tmp_path):
    with pytest.raises(RuntimeError, match="must match") as unprofiled:
        reference(X, torch.ones(7))
    with pytest.raises(RuntimeError) as raised, edge.profile(reference, tmp_path / "trace.json") as prof:
        reference(X, torch.ones(7))
    assert str(raised.value) == str(unprofiled.value)
    assert [op["name"] for op in rows(prof)] == ["aten::sub", "aten::mul", "aten::add"]
    assert (tmp_path / "trace.json").exists()


def test_a_trace_that_cannot_be_written_hides_no_error_and_loses_no_events(reference, tmp_path):
    (tmp_path / "gone").mkdir()
    prof = edge.profile(reference, tmp_path / "gone" / "trace.json")
    with pytest.warns(RuntimeWarning, match="No such file"), pytest.raises(KeyError), prof:
        reference(X, X)
        (tmp_path / "gone").rmdir()
        raise KeyError
    assert len(rows(prof)) == 5
    with pytest.raises(FileNotFoundError, match="folder of trace_file"):
        edge.profile(reference, tmp_path / "gone" / "trace.json")


def test_a_wrong_kind_of_module_is_refused():
    for wrong, advice in (
        (B(), r"torch_ext\.profile\(\)"),
        (script(B()), "_save_for_lite_interpreter"),
        ("model.pte", "profile_program"),
    ):
        with pytest.raises(TypeError, match=f"_load_for_lite_interpreter.*{advice}"):
            edge.profile(wrong)


@pytest.mark.parametrize("warmup", [0, 1])
def test_another_kineto_profiler_is_refused_and_unharmed(reference, warmup):
    schedule = torch.profiler.schedule(wait=0, warmup=1, active=1, repeat=1) if warmup else None
    with torch.profiler.profile(schedule=schedule, acc_events=True) as stock:
        with (
            pytest.raises(RuntimeError, match="Another Kineto profiler is already on"),
            edge.profile(reference),
        ):
            pass
        stock.step()
        X.sin()
    assert "aten::sin" in [event.name for event in stock.events()]


def test_one_inside_another_is_refused_on_any_thread(reference):
    errors = []

    def enter():
        try:
            edge.profile(reference).__enter__()
        except RuntimeError as error:
            errors.append(str(error))

    with edge.profile(reference) as prof:
        enter()
        thread = threading.Thread(target=enter)
        thread.start()
        thread.join()
        reference(X, X)
    assert ["already on" in error for error in errors] == [True, True]
    assert all(op["module"] for op in rows(prof)) and len(rows(prof)) == 5


def test_a_stock_profiler_started_inside_is_reported(reference):
    with pytest.raises(RuntimeError, match=r"(?i)already enabled|took its events"), edge.profile(reference):
        reference(X, X)
        with torch.profiler.profile(acc_events=True):
            reference(X, X)
    with edge.profile(reference) as prof:
        reference(X, X)
    assert len(rows(prof)) == 5


def test_it_runs_inside_the_main_profiler(reference):
    with (
        torch_ext.profile(profile_memory=True) as outer,
        edge.profile(reference, profile_memory=True) as inner,
    ):
        reference(X, X)
    assert [op["module"].rpartition(".")[2] for op in rows(inner)] == [op["name"] for op in rows(inner)]
    assert len(rows(inner)) == 5
    for prof in (outer, inner):
        assert "aten::sub" in [op["name"] for op in rows(prof)]
        assert [block["bytes"] for block in rows(prof, "memory")].count(X.nbytes) == 5


def test_a_profile_is_read_after_its_one_block(reference):
    with edge.profile(reference) as prof:
        assert "no events yet" in repr(prof)
        with pytest.raises(RuntimeError, match="until its `with` block has ended"):
            prof.table()
    assert len(prof.events) == 0
    with pytest.raises(RuntimeError, match="records once"), prof:
        pass


def test_a_profile_that_is_dropped_stops_recording(reference):
    edge.profile(reference).__enter__()
    gc.collect()
    with edge.profile(reference) as prof:
        reference(X, X)
    assert len(rows(prof)) == 5


def test_the_import_needs_no_torch_executorch_or_compiler(run_python):
    script = """
        import sys, torch_ext.edge
        print([name for name in ("torch", "executorch", "torch_ext._native._edge") if name in sys.modules])
    """
    assert run_python(script).stdout == "[]\n"
