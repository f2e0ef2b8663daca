"""Times the job page in Chromium, its API and `rankmem top`, for large jobs and for many jobs.

Usage: python benchmarks/page.py. It needs Chromium and Playwright. The jobs are made up, and the collector is real.
Each figure is the median of three. It fails if the page of a 1,024-rank job takes a second to draw.
"""

import os
import statistics
import sys
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))

from pages.browser import chromium
from pages.stage import Stage, made_up
from rankmem_cli.client import Client
from rankmem_cli.top.asking import current_jobs
from rankmem_cli.top.browsing import Browser
from rankmem_cli.top.feed import snapshot_of
from rankmem_cli.top.screens import screen
from rankmem_collector.pages.sharing import KEPT_FOR_COSTS, LEAST_SECONDS, MOST_SECONDS

ROUNDS = 3
# Resolves after the frame that holds the element has been painted, with the time since navigation began.
PAINTED = """selector => new Promise(resolve => {
    const done = () => setTimeout(() => resolve(performance.now() / 1000));
    const look = () => requestAnimationFrame(document.querySelector(selector) ? done : look);
    look();
})"""
API_SECONDS = "performance.getEntriesByType('resource')[0].duration / 1000"


def timed(work):
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def measure(browser, stage, job_id):
    fragment, selector = (f"#job={job_id}", "canvas") if job_id else ("", ".job")
    client, rounds, expires_at = Client(collector=stage.target), [], 0
    top = Browser(snapshot_of(current_jobs([client], job_id, None)))
    top.press("enter" if job_id else "")
    for _ in range(ROUNDS):
        time.sleep(max(0, expires_at - time.monotonic()))  # so that the collector has no answer ready
        with browser.new_page() as page:
            page.goto(f"{stage.url}/{fragment}", wait_until="commit")
            figures = {"page": page.evaluate(PAINTED, selector), "of which API": page.evaluate(API_SECONDS)}
        expires_at = time.monotonic() + min(MOST_SECONDS, max(LEAST_SECONDS, KEPT_FOR_COSTS * figures["of which API"]))
        figures["top's refresh"] = timed(lambda: snapshot_of(current_jobs([client], job_id, None)))
        figures["top's key"] = timed(lambda: (top.press("down"), screen(top, "", 79, 24)))
        rounds.append(figures)
    return {name: statistics.median(each[name] for each in rounds) for name in rounds[0]}


def main():
    loads = {
        "1 job of 1,024 ranks": ("large", made_up("large", 1024, stages=16, seconds=64, every=2, leaking=77)),
        "1 job of 8,192 ranks": ("huge", made_up("huge", 8192, stages=16, seconds=4, every=2)),
        "2,000 jobs of 4 ranks": ("", (report for number in range(2000) for report in made_up(f"job-{number}", 4))),
    }
    print(f"{os.cpu_count()} cores, with a load average of {os.getloadavg()[0]:.1f}")
    results = {}
    with chromium() as browser:
        for name, (job_id, reports) in loads.items():
            with Stage() as stage:
                stage.hear(reports)
                results[job_id] = figures = measure(browser, stage, job_id)
            print(f"{name:22}", "  ".join(f"{what} {1000 * each:.0f} ms" for what, each in figures.items()), flush=True)
    if results["large"]["page"] >= 1:
        sys.exit("the page of a 1,024-rank job took a second or more")


if __name__ == "__main__":
    main()
