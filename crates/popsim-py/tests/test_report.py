"""The report's figures and controls, in Chromium."""

import decoders
import numpy as np
import popsim
from models import FLOAT, mlp, model
from onnx import helper
from pages import picture, rows
from playwright.sync_api import expect


def test_the_figures_equal_the_json(show, profile):
    page, data = show(profile.to_html()), profile.to_dict()
    expect(page.locator("h1")).to_have_text("Fits ipu2")
    expect(page.locator("#latency")).to_contain_text(
        f"{data['device_seconds'] * 1e6:.1f} µs {data['cycles']['total']:,} cycles"
    )
    expect(page.locator("#fullest")).to_contain_text(f"{data['memory']['max_tile_bytes'] / 1024:.1f} KiB of 624.0 KiB")
    # The vendor states 62.4 TFLOP/s in f32.
    expect(page.locator("#peak .figure")).to_have_text(f"{data['flops'] / data['device_seconds'] / 62.41e12:.1%}")
    expect(page.locator("#findings li").first).to_contain_text("2 MatMul nodes take")
    assert sorted((row[0], row[1], row[2], row[5], row[6], row[9]) for row in rows(page, "#node-table")) == sorted(
        (
            op["name"],
            op["kind"],
            f"{op['cycles']['total']:,}",
            f"{op['exchange_bytes']:,}",
            f"{op['flops']:,}",
            "\n".join(op["plans"]),
        )
        for op in data["ops"]
    )
    expect(page.locator("#loss")).to_be_hidden()


def test_a_tile_is_chosen_by_pointer_key_or_number(show, profile):
    page = show(profile.to_html())
    page.select_option("#tile-scope", "all")

    def assert_chosen(tile):
        expect(page.locator("#tile")).to_have_value(str(tile))
        expect(page.locator("#tile-total")).to_have_text(f"{profile.tiles['total'][tile]:,} of 638,976 bytes")
        expect(page.locator("#tile-reach")).to_contain_text(f"spans {profile.tile_spans[tile]:,}")
        listed = [(name, count) for name, count, _ in rows(page, "#tile-contents")]
        assert sorted(listed) == sorted((tensor["name"], f"{tensor['bytes']:,}") for tensor in profile.tensors(tile))

    assert_chosen(profile.memory["fullest_tile"])
    side = page.locator("#chip").bounding_box()["width"] / 46
    page.locator("#chip").click(position={"x": 3.5 * side, "y": 2.5 * side})
    assert_chosen(2 * 46 + 3)
    for key, tile in [("ArrowRight", 96), ("ArrowUp", 50), ("End", 1471), ("ArrowRight", 1471)]:
        page.keyboard.press(key)
        assert_chosen(tile)
    page.fill("#tile", "700")
    assert_chosen(700)


def test_live_memory_lists_the_tensors_of_each_step(show, profile):
    page, data = show(profile.to_html()), profile.to_dict()
    page.focus("#moment")
    page.keyboard.press("Home")
    live = {}
    for step in data["memory"]["moments"]:
        if step is not None:
            expect(page.locator("#moment-name")).to_contain_text(data["steps"][step]["name"])
            live[data["steps"][step]["name"]] = {name for name, *_ in rows(page, "#live-tensors")}
        page.keyboard.press("ArrowRight")
    assert {"x", "w0", "w1"} <= live["first/multiply"] and "y" not in live["first/multiply"]
    assert "w0" in live["second/multiply"] and "x" not in live["second/multiply"]


def test_the_table_sorts_and_searches(show, profile):
    page = show(profile.to_html())
    page.get_by_role("button", name="FLOPs").press("Enter")
    assert [row[0] for row in rows(page, "#node-table")][:3] == ["first", "second", "relu"]
    page.keyboard.press("Enter")
    assert rows(page, "#node-table")[-1][0] == "first"
    page.fill("#search", "matmul 512×64")
    assert [row[0] for row in rows(page, "#node-table")] == ["second"]


def test_the_timeline_steps_and_zooms_on_several_ipus(show):
    piped = popsim.profile(mlp((256, 256, 256)), batch_size=32, ipus=2, tiles=64, pipeline=True, accumulate=4)
    page, data = show(piped.to_html()), piped.to_dict()
    expect(page.locator("#timeline-keys")).to_contain_text("link")
    box = page.locator("#lanes").bounding_box()
    page.locator("#lanes").click(position={"x": box["width"] - 1, "y": 130})
    for event in [event for event in data["timeline"] if event["ipu"] == 1][:-4:-1]:
        expect(page.locator("#event")).to_contain_text(
            f"{data['steps'][event['step']]['name']}, on IPU 1 from cycle {event['start']:,}"
        )
        page.keyboard.press("ArrowLeft")
    whole = picture(page, "#lanes")
    page.keyboard.press("+")
    assert picture(page, "#lanes") != whole
    page.keyboard.press("0")
    assert picture(page, "#lanes") == whole


def test_it_is_light_or_dark(show, profile):
    page = show(profile.to_html())

    def look():
        return page.evaluate("getComputedStyle(document.body).backgroundColor"), picture(page, "#chip")

    light = look()
    page.click("#theme")
    dark = look()
    page.reload()
    assert light[0] != dark[0] and light[1] != dark[1] and look() == dark
    page.emulate_media(color_scheme="dark")
    page.evaluate("location.hash = ''")
    page.reload()
    assert look() == dark


def test_names_are_text(show):
    names = ("</script><script>alert(1)</script>", "<img src=x onerror=alert(1)><!--", "\"'&amp;\u2028\\ ${x} {0}")
    nasty = popsim.profile(
        mlp(names=names, weight="<b>"), batch_size=4, target=popsim.Target(name="<i>", tiles_per_ipu=1)
    )
    page = show(nasty.to_html(against=nasty))
    assert set(names) <= {row[0] for row in rows(page, "#node-table")}
    assert "<b>0" in {row[0] for row in rows(page, "#tile-contents")}
    expect(page.locator("h1")).to_have_text("Fits <i> cut to 1 tile")
    assert page.locator("img").count() == 0 and page.locator("script").count() == 3
    expect(show(nasty._repr_html_()).frame_locator("iframe").locator("#node-table")).to_contain_text(names[0])


def test_two_profiles_stand_side_by_side(show, profile):
    small = popsim.profile(mlp((256, 512, 64)), dims={"batch": 32}, target=popsim.Target(tile_bytes=65536), tiles=4)
    page = show(small.to_html(against=profile))
    expect(page.locator("h1")).to_have_text("Does not fit custom ipu2 cut to 4 tiles")
    expect(page.locator("#findings li").first).to_contain_text(f"Tile {small.memory['fullest_tile']} is")
    own, other = small.cycles["total"], profile.cycles["total"]
    assert ["total cycles", f"{own:,}", f"{other:,}", f"{own / other - 1:+.1%}"] in rows(page, "#comparison")
    expect(page.locator("#tile-total")).to_contain_text("over")
    page.locator("#sides input").last.check()
    expect(page.locator("#tile-total")).to_have_text(f"{profile.memory['max_tile_bytes']:,} of 638,976 bytes")


def test_training_adds_the_loss_curve(show):
    session = popsim.TrainingSession(mlp(), loss="mse", tiles=8)
    losses = [
        session.step({"x": np.ones((2, 32), np.float32), "labels": np.ones((2, 8), np.float32)}) for _ in range(5)
    ]
    page = show(session.profile().to_html())
    expect(page.locator("#loss-summary")).to_have_text(f"From {losses[0]:.4g} to {losses[-1]:.4g} in 5 steps.")
    expect(page.locator("#loss canvas")).to_be_visible()


def test_a_program_that_does_nothing_has_a_page_too(show):
    empty = model([helper.make_node("Identity", ["x"], ["y"])], [("x", FLOAT, [0])], [("y", FLOAT, [0])])
    page = show(popsim.profile(empty, tiles=1).to_html())
    page.locator("#lanes").click()
    page.keyboard.press("ArrowRight")
    expect(page.locator("#verdict")).to_contain_text("No step takes any cycles")


def test_the_page_of_a_generation_shows_either_phase(show, tmp_path):
    result = popsim.Generator(decoders.decoder().model(), tiles=16).profile(prompt_length=20)
    result.save_report(tmp_path / "both.html")
    page = show((tmp_path / "both.html").read_text(encoding="utf-8"))
    expect(page.locator("#generation")).to_contain_text(f"{round(result.tokens_per_second):,}")
    for phase, profile in (("Prefill", result.prefill), ("Decode", result.decode)):
        page.get_by_label(phase).check()
        expect(page.locator("#latency")).to_contain_text(f"{profile.cycles['total']:,} cycles")
