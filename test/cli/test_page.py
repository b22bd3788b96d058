"""The page, in headless Chromium."""

import re
import shutil

import numpy as np
import pyarrow as pa
import pytest
from cli import made_up
from playwright.sync_api import sync_playwright

import torch_ext
from torch_ext.events.metadata import Metadata
from torch_ext.result import from_rows

_QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-quic", "--disable-sync"]


@pytest.fixture(scope="module")
def browser():
    found = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    with sync_playwright() as playwright:
        where = {"executable_path": found} if found else {"channel": "chrome"}
        yield playwright.chromium.launch(args=_QUIET, **where)


@pytest.fixture
def show(browser, tmp_path):
    """Opens a profile's page offline. Any error, dialog or request that it makes fails the test."""
    path, trouble = tmp_path / "page.html", []
    page = browser.new_page(offline=True)
    for event in ("pageerror", "console", "dialog"):
        page.on(event, lambda what: trouble.append(what))
    page.on("request", lambda request: request.url == path.as_uri() or trouble.append(request.url))

    def show(profile):
        profile.export_html(path)
        page.goto(path.as_uri())
        assert not re.search("NaN|undefined|Infinity", page.inner_html("main"))
        return page

    yield show
    page.close()
    assert trouble == []


@pytest.fixture
def page(show):
    return show(made_up.training(slower={"aten::op_b2": 3}))


def column(page, section, number=1):
    return page.locator(f"#{section} tbody td:nth-child({number})").all_text_contents()


def test_the_verdict_comes_first_and_the_figures_are_right(page):
    assert page.locator("nav a").all_text_contents() == ["Verdict", "Steps", "Ops", "Modules", "Memory"]
    assert page.inner_text("h1") == "A typical step takes 13.0 ms, 92% of it in forward."
    assert page.locator("#ops tbody tr:first-child td").all_text_contents() == (
        ["aten::op_b2", "10", "30.0 ms", "25.0%", "30.0 ms", "3.00 ms", "10.0 KiB"]
    )
    assert page.inner_text("#steps .readout") == "Step 0: 13.0 ms (forward 12.0 ms, other 1.00 ms)."
    assert page.inner_text("#memory h3") == "cpu: peak 10.0 KiB"
    assert sorted(column(page, "memory")) == sorted(made_up.LAYERS)


def test_everything_works_by_keyboard(page):
    def press(*keys):
        for key in keys:
            page.keyboard.press(key)

    def width(name):
        return page.locator(f'.flame [aria-label^="{name}:"]').bounding_box()["width"]

    press(*["Tab"] * 6, "ArrowRight")
    assert page.inner_text("#steps .readout").startswith("Step 1:")
    press("End")
    assert page.inner_text("#steps .readout").startswith("Step 9:")

    press("Tab", *"OP_B")
    assert column(page, "ops") == [f"aten::op_b{n}" for n in (2, 0, 1, 3, 4)]
    press("Tab", "Tab", "Enter", "Enter")  # by name, then reversed
    assert column(page, "ops") == [f"aten::op_b{n}" for n in (4, 3, 2, 1, 0)]
    assert page.get_attribute("#ops th", "aria-sort") == "descending"

    whole = width("net")
    assert width("net.b") == pytest.approx(whole * 7 / 12, abs=2)
    press(*["Tab"] * 7, "ArrowDown", "ArrowRight", "Enter")
    assert width("net.a") == whole and width("net.a.0") == pytest.approx(whole / 5, abs=2)
    assert page.inner_text("#modules .readout").startswith("net.a: 50.1 ms, 41.7% of all")
    press("Escape")
    assert width("net.a") < whole / 2

    press("Tab", "ArrowRight")
    assert page.inner_text("#memory .readout").startswith("9.00 KiB at ")


def test_sorting_and_zooming_by_pointer(page):
    page.click("#ops th:has-text('Self') button")
    assert column(page, "ops")[-1] == "aten::op_b2"
    page.click('.flame [aria-label^="net.b.2:"]')
    assert page.locator(".flame button").all_text_contents() == ["b", "net", "2"]


def test_names_stay_text(show):
    names = [
        "</script><script>alert(1)</script>",
        "<!--<script>",
        "<img src=x onerror=alert(1)>",
        "&amp; $data ${x}",
    ]
    names += ["__proto__", "constructor", "é漢🔥", "\\u003c", "'\""]
    page = show(made_up.named(names, host=names[0], notes=names))
    assert sorted(column(page, "ops")) == sorted(column(page, "device")) == sorted(names)
    assert page.locator(".note").all_text_contents() == names
    assert set(names) <= set(page.locator(".flame button").all_text_contents())
    assert page.locator("script").count() == 2 and page.locator("img").count() == 0


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_text_has_enough_contrast_and_fits_a_phone(page, scheme):
    def luminance(name):
        colour = page.evaluate("n => getComputedStyle(document.body).getPropertyValue('--' + n)", name)
        channels = np.array(list(bytes.fromhex(colour.strip("# ")))) / 255
        return np.where(channels < 0.04045, channels / 12.92, ((channels + 0.055) / 1.055) ** 2.4) @ [
            0.2126,
            0.7152,
            0.0722,
        ]

    page.emulate_media(color_scheme=scheme)
    assert (luminance("card") > 0.5) == (scheme == "light")
    pairs = [(ink, "card") for ink in ("ink", "faint", "accent")]
    for pair in pairs + [("ink", ground) for ground in ("tint", "rule", "flame-forward", "flame-backward")]:
        darker, lighter = sorted(map(luminance, pair))
        assert (lighter + 0.05) / (darker + 0.05) >= 4.5, pair
    page.set_viewport_size({"width": 375, "height": 700})
    assert page.evaluate("document.documentElement.scrollWidth") <= 375


def test_ranks_stand_side_by_side(show, tmp_path):
    for rank in range(3):
        made_up.training(rank=rank, slower={"all": 1 + rank}).save(tmp_path / f"{rank}.parquet")
    page = show(torch_ext.load(tmp_path))
    assert column(page, "ranks") == ["0", "1", "2"]
    assert column(page, "ranks", 3) == ["100 ms", "200 ms", "300 ms"]
    assert "mean over 3 ranks" in page.inner_text("#steps")


def test_an_empty_profile(show):
    with torch_ext.profile(profile_memory=True) as idle:
        pass
    assert show(idle).inner_text("h1") == "No op ran during this profile."


def test_a_million_events_fit_and_keep_their_peak(show, tmp_path):
    number = np.arange(1_000_000)
    kind = np.where(number % 100 == 0, 0, 1 + number % 2)
    names = [f"{n}{'<🔥' * 200}" for n in range(10_000)]
    size = np.where(number % 4 == 1, 8, -8)
    size[[500_001, 500_003]] = (2**30, -(2**30))
    columns = {
        "kind": pa.DictionaryArray.from_arrays(kind.astype(np.int32), ["step", "op", "memory"]),
        "name": pa.DictionaryArray.from_arrays((number // 2 % len(names)).astype(np.int32), names),
        "start_ns": number * 10,
        "duration_ns": np.array([1000, 5, 0])[kind],
        "step": pa.array(number // 100, mask=kind != 0),
        "bytes": pa.array(size, mask=kind != 2),
    }
    metadata = Metadata(options=["with_modules", "profile_memory"])
    page = show(from_rows(pa.table(columns | {"module": columns["name"]}), metadata))
    assert (tmp_path / "page.html").stat().st_size < 2_000_000
    assert page.inner_text("#memory h3") == "cpu: peak 1.00 GiB"
    assert "more rows are not in this page" in page.inner_text("#ops")
