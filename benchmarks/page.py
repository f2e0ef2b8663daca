"""Times the job page in Chromium, its API and `rankmem top`, for large jobs and for many jobs.

It needs Chromium and Playwright. The jobs are made up, and the collector is real.
"""

import statistics
import time
from dataclasses import replace

from benchmarks.table import Row, spread
from rankmem_cli.top.asking import current_jobs
from rankmem_cli.top.browsing import Browser
from rankmem_cli.top.feed import snapshot_of
from rankmem_cli.top.screens import screen
from rankmem_client.client import Client
from rankmem_collector.web.cache import KEEP_FACTOR, LEAST_SECONDS, MOST_SECONDS
from support.browser import chromium
from support.stage import Stage, made_up

ROUNDS = 3
TARGET_LOAD = "1 job of 1,024 ranks"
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


def time_views(browser, stage, job_id, times):
    fragment, selector = (f"#job={job_id}", "canvas") if job_id else ("", ".job")
    client, rounds, expires_at = Client(collector=stage.target), [], 0
    top = Browser(snapshot_of(current_jobs([client], job_id, None)))
    top.press("enter" if job_id else "")
    for _ in range(times):
        time.sleep(max(0, expires_at - time.monotonic()))  # so that the collector has no answer ready
        with browser.new_page() as page:
            page.goto(f"{stage.url}/{fragment}", wait_until="commit")
            figures = {"page": page.evaluate(PAINTED, selector), "of which API": page.evaluate(API_SECONDS)}
        expires_at = time.monotonic() + min(MOST_SECONDS, max(LEAST_SECONDS, KEEP_FACTOR * figures["of which API"]))
        figures["top's refresh"] = timed(lambda: snapshot_of(current_jobs([client], job_id, None)))
        figures["top's key"] = timed(lambda: (top.press("down"), screen(top, "", 79, 24)))
        rounds.append(figures)
    return rounds


def loads(quick):
    """Each one's name, the job to open, and its reports."""
    if quick:
        return [("1 job of 8 ranks", "small", made_up("small", 8))]
    return [
        (TARGET_LOAD, "large", made_up("large", 1024, stages=16, seconds=64, every=2, leaking=77)),
        ("1 job of 8,192 ranks", "huge", made_up("huge", 8192, stages=16, seconds=4, every=2)),
        ("2,000 jobs of 4 ranks", "", (report for number in range(2000) for report in made_up(f"job-{number}", 4))),
    ]


def measure(quick):
    with chromium() as browser:
        for name, job_id, reports in loads(quick):
            with Stage() as stage:
                stage.hear(reports)
                rounds = time_views(browser, stage, job_id, 1 if quick else ROUNDS)
            for what in rounds[0]:
                milliseconds = [1000 * each[what] for each in rounds]
                row = Row(f"Views, {name}", what, "", spread(milliseconds, "ms"))
                if (name, what) == (TARGET_LOAD, "page"):
                    row = replace(row, target="< 1,000 ms", met=statistics.median(milliseconds) < 1000)
                yield row
