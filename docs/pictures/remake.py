"""Remakes the pictures in this folder, from recorded jobs and one made-up job that go through a real collector.

Usage: python docs/pictures/remake.py. It needs Chromium, Playwright and Pillow.
"""

import io
import sys
from pathlib import Path

from PIL import Image
from rich.console import Console
from rich.terminal_theme import TerminalTheme

HERE = Path(__file__).resolve().parent
sys.path.insert(0, str(HERE.parents[1] / "tests"))

from rankmem_cli.top.asking import current_jobs  # noqa: E402
from rankmem_cli.top.browsing import Browser  # noqa: E402
from rankmem_cli.top.feed import snapshot_of  # noqa: E402
from rankmem_cli.top.screens import screen  # noqa: E402
from rankmem_cli.views.summary import summary  # noqa: E402
from rankmem_client.client import Client  # noqa: E402
from support.browser import chromium  # noqa: E402
from support.stage import Stage, made_up  # noqa: E402

COLOURS = ["11151c", "ff8585", "62cd92", "f0b24f", "72adf5", "c79bf0", "4fcbb6", "e4e8ef"]
RGB = [tuple(bytes.fromhex(colour)) for colour in COLOURS]
TERMINAL = """<meta charset="utf-8"><pre style="display: inline-block; margin: 0; padding: 14px 16px;
font: 14px/17px 'DejaVu Sans Mono', monospace; color: {foreground}; background: {background}">{code}</pre>"""


def save(name, png):
    Image.open(io.BytesIO(png)).convert("RGB").quantize(256, Image.Quantize.MAXCOVERAGE, dither=0).save(
        HERE / name, optimize=True
    )


def picture_of_page(browser, name, address, scheme, last):
    with browser.new_page(viewport={"width": 1200, "height": 600}, color_scheme=scheme, locale="en-GB") as page:
        page.goto(address)
        page.wait_for_selector("canvas")
        box = page.locator(last).bounding_box()
        clip = {"x": 0, "y": 0, "width": 1200, "height": box["y"] + box["height"] + 11}
        save(name, page.screenshot(full_page=True, clip=clip))


def picture_of_text(browser, name, parts, width):
    console = Console(file=io.StringIO(), width=width, record=True, highlight=False)
    for part in parts:
        console.print(part)
    with browser.new_page(viewport={"width": 1200, "height": 600}) as page:
        theme = TerminalTheme(RGB[0], RGB[-1], RGB)
        page.set_content(console.export_html(theme=theme, code_format=TERMINAL, inline_styles=True))
        save(name, page.locator("pre").screenshot())


def main():
    with Stage() as stage, chromium() as browser:
        stage.hear(made_up("made-up-1024", 1024, stages=16, seconds=60, every=2, leaking=77, node="gpu"))
        picture_of_page(browser, "large-job.png", f"{stage.url}/#job=made-up-1024", "dark", "#timeline")
        stage.play("pipeline", node="node-1")
        stage.play("leak_pipeline", share=0.75, node="node-2")
        picture_of_page(browser, "page.png", f"{stage.url}/#job=leak_pipeline", "light", "#timeline")

        def jobs(job_id):
            return current_jobs([Client(collector=stage.target)], job_id, None)

        top = Browser(snapshot_of(jobs("leak_pipeline")))
        top.press("enter")
        picture_of_text(browser, "top.png", screen(top, "", 79, 16), 80)
        picture_of_text(browser, "summary.png", summary(jobs("pipeline")[0]), 110)


if __name__ == "__main__":
    main()
