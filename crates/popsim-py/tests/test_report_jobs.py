"""What people come to the report for, in Chromium."""

import re

import numpy as np
import popsim
import pytest
from models import FLOAT, mlp, model
from onnx import helper
from pages import picture, rows
from playwright.sync_api import expect

LONG_PIPELINE = {"ipus": 2, "pipeline": True, "accumulate": 64, "batch_size": 64, "tiles": 8}


def blocks(count=4, width=128):
    """Layers whose names nest, as PyTorch's do."""
    nodes, weights, x = [], {}, "x"
    for block in range(count):
        for layer in ["up", "down"]:
            name = f"/blocks.{block}/{layer}"
            weights[f"{name}.weight"] = np.full((width, width), 0.01, np.float32)
            nodes.append(helper.make_node("MatMul", [x, f"{name}.weight"], [f"{name}:0"], f"{name}/MatMul"))
            nodes.append(helper.make_node("Softmax", [f"{name}:0"], [x := f"{name}:1"], f"{name}/Softmax"))
    return model(nodes, [("x", FLOAT, ["batch", width])], [(x, FLOAT, ["batch", width])], weights)


@pytest.fixture(scope="module")
def layered():
    return popsim.profile(blocks(), batch_size=16, tiles=16)


@pytest.fixture(scope="module")
def pipeline():
    options = {"loss": "mse", "pipeline": True, "accumulate": 12, "batch_size": 96, "tiles": 16}
    return popsim.profile(blocks(5), ipus=3, **options)


def as_options(flags):
    pairs = (flag.strip().partition(" ") for flag in flags.split("--")[1:])
    return {name.replace("-", "_"): value or True for name, _, value in pairs}


@pytest.mark.parametrize(
    ("sizes", "batch", "first", "absent"),
    [((640, 640, 640), 1, "--half", "--accumulate"), ((16, 512, 16), 4096, "--accumulate", "--stream-weights")],
)
def test_a_model_that_does_not_fit_gets_remedies_that_suit_it(show, sizes, batch, first, absent):
    options = {"batch_size": batch, "tiles": 4}
    crowded = model_without_hidden(sizes)
    profile = popsim.profile(crowded, **options)
    page = show(profile.to_html())
    expect(page.locator("h1")).to_have_text("Does not fit ipu2 cut to 4 tiles")
    expect(page.locator("#run")).to_contain_text(f"x={batch}x{sizes[0]}")
    expect(page.locator("#run")).to_contain_text("4 of its 1,472 tiles")
    flags = page.locator("#remedies code").all_text_contents()
    assert flags[0].startswith(first) and not any(flag.startswith(absent) for flag in flags)
    assert "--tiles 1472" in flags and flags[-1] == "--fit"
    assert popsim.profile(crowded, **options | as_options(flags[0])).fits

    page.context.grant_permissions(["clipboard-read", "clipboard-write"])
    page.get_by_role("button", name=f"Copy {flags[0]}").press("Enter")
    assert page.evaluate("navigator.clipboard.readText()") == flags[0]

    expect(page.locator("#live-scope option:checked")).to_have_text(f"tile {profile.memory['fullest_tile']}")
    expect(page.locator("#moment-name")).to_contain_text(profile.to_dict()["memory"]["peak_step"])


@pytest.mark.parametrize(("width", "options"), [(1024, {}), (400, {"loss": "mse", "optimizer": "adam"})])
def test_one_giant_weight_gets_tensor_parallelism_and_not_just_more_ipus(show, width, options):
    giant, options = model_without_hidden((width, width, 4)), options | {"batch_size": 1, "tiles": 4}
    flags = show(popsim.profile(giant, **options).to_html()).locator("#remedies code").all_text_contents()
    (splitting,) = [flag for flag in flags if "--ipus" in flag]
    assert "--tensor-parallel" in splitting and "--stream-weights" not in flags
    assert popsim.profile(giant, **options | as_options(splitting)).fits


def test_a_sparse_layer_gets_its_own_settings_and_remedies(show):
    page = show(popsim.plan_sparse(2048, 2048, 64, 0.25, block=16, tiles=4).profile.to_html())
    assert {"--rows 2048", "--density 0.25"} <= set(page.locator("#run code").all_text_contents())
    assert page.locator("#remedies code").all_text_contents() == ["--half", "--batch 32", "--tiles 1472"]


def test_a_comparison_names_the_rate_and_the_pruning_that_differ(show):
    page = show(trained(lr=0.5, prune=0.5).to_html(against=trained(lr=0.25, prune=0.25)))
    assert page.locator("#comparison .side-1 code").all_text_contents() == ["--lr 0.25", "--prune 0.25"]


def test_uneven_stages_are_named_as_the_cause():
    profile = popsim.profile(model_without_hidden((512, 512, 4)), **LONG_PIPELINE)
    assert "Move layers from IPU 0 to IPU 1" in str(profile) and "More micro-batches" not in str(profile)


def test_arrows_move_between_the_names_of_nodes(show, layered):
    page = show(layered.to_html())
    names = page.locator("#node-table tbody button")
    names.first.press("ArrowDown")
    expect(names.nth(1)).to_be_focused()
    assert page.locator("#node-table tbody [tabindex='0']").all_text_contents() == [names.nth(1).text_content()]


def model_without_hidden(sizes):
    made = mlp(sizes)
    del made.graph.output[1]
    return made


def test_a_pipeline_says_who_waits_and_why(show, pipeline):
    page, data = show(pipeline.to_html()), pipeline.to_dict()
    total, ipus, stages = data["cycles"]["total"], data["ipus"], data["stages"]
    idlest = max(range(3), key=lambda ipu: ipus[ipu]["waiting"])
    slowest = max(stages, key=lambda stage: stage["busy"])
    text = page.locator("#ipus").inner_text()
    assert f"IPU {idlest} waits most, for {ipus[idlest]['waiting'] / total:.1%}" in text
    assert f"The slowest stage is {slowest['name']} on IPU {slowest['ipu']}" in text
    assert [row[:3] for row in rows(page, "#ipus")] == [
        [name, f"{each['busy']:,}", f"{each['waiting'] / total:.1%}"]
        for name, each in [(f"IPU {n}", ipu) for n, ipu in enumerate(ipus)]
        + [(f"{stage['name']} on IPU {stage['ipu']}", stage) for stage in stages]
    ]
    # Waiting is a phase of its own, and syncs are short.
    expect(page.locator("#timeline-keys")).to_contain_text("waiting")
    assert sum(event["sync"] for event in data["timeline"]) < sum(event["waiting"] for event in data["timeline"])

    def ends(profile):
        found = re.search(r"Filling takes (.*)% of the run and draining (.*?)%", str(profile))
        return float(found[1]) + float(found[2])

    assert re.search("Filling takes .*?,", str(pipeline))[0] in text
    # Five stages and 12 micro-batches make 16 rounds, of which 8 are not full. With 48 that is 8 of 52.
    longer = popsim.profile(blocks(5), ipus=3, loss="mse", pipeline=True, accumulate=48, batch_size=384, tiles=16)
    assert 25 < ends(pipeline) < 50 and 7 < ends(longer) < 16


def test_replicas_are_live_at_the_same_time(show):
    def live(replicas):
        page = show(popsim.profile(blocks(1), batch_size=8 * replicas, replicas=replicas, tiles=8).to_html())
        listed = {name: int(count.replace(",", "")) for name, count, _ in rows(page, "#live-tensors")}
        return page.locator("#moment").get_attribute("max"), listed

    (steps, one), (steps_of_two, two) = live(1), live(2)
    assert steps_of_two == steps and two == {name: 2 * count for name, count in one.items()}


def figures(page):
    texts = [page.locator(each).inner_text() for each in ["h1", "#tile-total", "#moment-name", "#event", "#shown"]]
    controls = [page.input_value(each) for each in ["#tile", "#part", "#live-scope", "#search"]]
    return texts, controls, rows(page, "#node-table"), picture(page, "#chip"), page.is_checked("#sides input >> nth=1")


def test_back_and_a_shared_link_bring_the_view_back(show, profile, layered):
    html = profile.to_html(against=layered)
    page = show(html)
    first = figures(page)
    page.locator("#sides input").last.check()
    page.fill("#tile", "7")
    page.select_option("#part", "code")
    page.select_option("#live-scope", "tile")
    page.fill("#search", "up/")
    page.click("#zoom-in")
    chosen, fragment = figures(page), "#" + page.url.partition("#")[2]
    assert all(before != after for before, after in zip(first, chosen, strict=True))
    page.goto("about:blank")
    page.go_back()
    assert figures(page) == chosen
    assert figures(show(html, fragment)) == chosen
    assert figures(show(html, "#side=x&tile=&part=constructor&on=__proto__&sort=?&from=no&step=NaN")) == first


def test_a_node_is_found_on_the_timeline_and_back(show, layered):
    page = show(layered.to_html())
    page.get_by_role("button", name="/blocks.2/down/Softmax").press("Enter")
    expect(page.locator("#lanes")).to_be_focused()
    expect(page.locator("#event")).to_contain_text("/blocks.2/down/Softmax")
    page.fill("#search", "blocks.2")
    page.locator("#lanes").click(position={"x": 70, "y": 30})
    node = re.match("/blocks.0/up/[A-Za-z]+", page.locator("#event").inner_text())[0]
    page.locator("#show-node").press("Enter")
    expect(page.locator("#node-table [aria-current] button")).to_have_text(node)
    expect(page.locator("#node-table [aria-current] button")).to_be_focused()


def test_zooming_keeps_the_place_and_the_timeline_pans(show, layered):
    page, data = show(layered.to_html(), "#event=20"), layered.to_dict()
    middle = (data["timeline"][20]["start"] + data["timeline"][21]["start"]) / 2

    def shown():
        return [int(each.replace(",", "")) for each in re.findall("[0-9,]+", page.locator("#shown").inner_text())[:2]]

    page.focus("#lanes")
    for _ in range(2):
        page.keyboard.press("+")
        start, end = shown()
        assert (middle - start) / (end - start) == pytest.approx(middle / data["cycles"]["total"], abs=0.01)
    page.keyboard.press("PageDown")
    assert shown() == pytest.approx([(start + end) / 2, end + (end - start) / 2], abs=1)
    page.locator("#pan").press("Home")
    assert shown() == [0, end - start]
    box = page.locator("#lanes").bounding_box()
    page.keyboard.down("Shift")
    page.mouse.move(box["x"] + 600, box["y"] + 20)
    page.mouse.down()
    page.mouse.move(box["x"] + 300, box["y"] + 20)
    page.mouse.up()
    assert shown()[0] == pytest.approx((end - start) * 300 / (box["width"] - 56), abs=2)


def trained(**options):
    session = popsim.TrainingSession(mlp(), loss="mse", tiles=8, **options)
    feed = {"x": np.ones((2, 32), np.float32), "labels": np.ones((2, 8), np.float32)}
    for _ in range(12):
        session.step(feed)
    session.evaluate(feed)
    return session.profile()


def test_two_sides_are_told_apart_and_keep_the_search_and_the_selection(show):
    page = show(trained(lr=0.01, optimizer="adam").to_html(against=trained(lr=1e20, momentum=0.5)))
    expect(page.locator("#comparison .side-0")).to_contain_text("--optimizer adam")
    expect(page.locator("#comparison .side-1 .alarm")).to_contain_text("Training diverged")
    assert page.locator("#comparison .side-0 .alarm").count() == 0
    assert next(row for row in rows(page, "#comparison") if row[0] == "last loss")[2] == "diverged"
    assert rows(page, "#evaluations")[0][0] == "12"

    def edge():
        return page.locator("#nodes").evaluate("section => getComputedStyle(section).borderLeftColor")

    page.fill("#search", "second")
    page.fill("#tile", "5")
    page.get_by_role("button", name="second", exact=True).click()
    colour = edge()
    page.locator("#sides input").last.check()
    assert edge() != colour
    expect(page.locator("#verdict .alarm")).to_contain_text("Training diverged")
    assert [page.input_value("#search"), page.input_value("#tile")] == ["second", "5"]
    expect(page.locator("#node-table [aria-current] button")).to_have_text("second")
    expect(page.locator("#event")).to_contain_text("second/")


def test_host_transfers_are_shown(show, profile):
    page = show(profile.to_html())
    expect(page.locator("#host .figure")).to_have_text(f"{profile.host_seconds * 1e6:.1f} µs 104.0 KiB")
    assert sum(int(row[8].replace(",", "") or 0) for row in rows(page, "#node-table")) == profile.cycles["host"]


def test_the_maps_key_has_its_colours(show, layered):
    totals = layered.tiles["total"]
    limit = int(np.median(totals)) // 8 * 8
    target = popsim.Target(tile_bytes=limit, plain_bytes=limit)
    profile = popsim.profile(blocks(), batch_size=16, tiles=16, target=target, memory_proportion=1)
    totals, page = profile.tiles["total"], show(profile.to_html())

    def colour_of(tile):
        read = """(canvas, [x, y]) => {
            const copy = new OffscreenCanvas(1, 1).getContext("2d");
            copy.drawImage(canvas, -x, -y);
            return [...copy.getImageData(0, 0, 1, 1).data].slice(0, 3);
        }"""
        return page.locator("#chip").evaluate(read, [int(tile) % 5 * 48 + 24, int(tile) // 5 * 48 + 8])

    compared = 0
    for key, tiles in [("#scale", totals <= limit), ("#over-scale", totals > limit)]:
        expect(page.locator(key)).to_be_visible(visible=bool(tiles.any()))
        if tiles.any():
            ends = [np.flatnonzero(totals == end)[0] for end in (totals[tiles].min(), totals[tiles].max())]
            gradient = page.locator(f"{key} i").evaluate("swatch => getComputedStyle(swatch).backgroundImage")
            assert list(map(int, re.findall("[0-9]+", gradient))) == colour_of(ends[0]) + colour_of(ends[1])
            compared += 1
    assert compared > 0 and not profile.fits


def test_nothing_is_cut_off_at_a_phones_width(show, pipeline):
    crowded = popsim.profile(mlp((640, 640, 640)), batch_size=1, tiles=1, prune=0.5, block=16)
    for html in [pipeline.to_html(against=crowded), crowded.to_html()]:
        page = show(html)
        page.set_viewport_size({"width": 360, "height": 740})
        page.reload()
        too_wide = """() => [...document.querySelectorAll("section :is(td, th, code, button, input, canvas, p, dd)")]
            .filter((each) => each.getBoundingClientRect().right > 360).map((each) => each.outerHTML.slice(0, 80))"""
        assert page.evaluate(too_wide) == []
        assert page.locator(".scroll").evaluate_all("all => all.every(each => each.scrollWidth <= each.clientWidth)")


def test_the_tab_key_reaches_every_control(show, layered, profile):
    page = show(layered.to_html(against=profile), "#from=10&to=900")
    # The names of nodes are one stop, within which the arrows move.
    buttons = "button:not(#node-table tbody [tabindex='-1'])"
    controls = page.locator(f"{buttons}, select, input:not([type=radio]), input:checked, canvas[id], .scroll")
    controls = controls.filter(visible=True)
    page.evaluate("addEventListener('focusin', ({ target }) => (target.dataset.reached = 'yes'))")
    for _ in range(controls.count()):
        page.keyboard.press("Tab")
    assert controls.evaluate_all("all => all.filter(each => !each.dataset.reached).map(each => each.outerHTML)") == []
    page.locator("#sides input").first.press("ArrowRight")
    expect(page.locator("h1")).to_have_text("Fits ipu2")


def test_the_roofline_has_each_node_that_computes(show, layered):
    page = show(layered.to_html())
    computing = {op["name"]: op for op in layered.ops if op["flops"]}
    page.locator("#roof").press("Home")
    seen = {}
    for _ in computing:
        name, speed = re.match("(.*): (.*) GFLOP/s", page.locator("#roof-point").inner_text()).groups()
        seen[name] = float(speed)
        page.keyboard.press("ArrowRight")
    assert seen == pytest.approx({name: op["flops"] / op["cycles"] * 1.325 for name, op in computing.items()}, 1e-3)
    expect(page.locator("#node-table [aria-current] button")).to_have_text(name)


def test_nodes_are_grouped_as_their_names_nest(show, layered):
    page = show(layered.to_html())
    page.get_by_label("Group by layer").press("Space")

    def assert_row(layer, count):
        cycles = sum(op["cycles"] for op in layered.ops if op["name"].startswith(layer))
        assert [layer, f"{count} nodes", f"{cycles:,}"] in [row[:3] for row in rows(page, "#node-table")]

    assert_row("/blocks.1/", 4)
    page.get_by_role("button", name="/blocks.1/", exact=True).press("Enter")
    assert_row("/blocks.1/up/", 2)
    page.keyboard.press("Enter")
    assert "/blocks.1/up/" not in [row[0] for row in rows(page, "#node-table")]


@pytest.mark.parametrize(
    ("options", "heading", "text"),
    [
        ({"tensor_parallel": 2}, "Tensor parallelism", "split over 2 IPUs"),
        ({"stream_weights": True}, "Streaming Memory", "128.0 KiB stay off the chip"),
        ({"half": True, "weights": "int8"}, "Number formats", "in f16. Weights are stored as int8"),
        ({"replicas": 2}, "Replicas", "2 copies"),
        ({"prune": 0.125, "block": 16}, "Sparse layers", "of 2"),
    ],
)
def test_the_page_shows_what_a_run_has(show, layered, options, heading, text):
    lead = show(popsim.profile(blocks(1), batch_size=16, tiles=8, **options).to_html()).locator("#lead")
    expect(lead).to_contain_text(heading)
    expect(lead).to_contain_text(text)
    expect(show(layered.to_html()).locator("#lead")).not_to_contain_text(text)
