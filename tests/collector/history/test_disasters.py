"""Crashes, full disks, damage and company."""

import random
import re
import resource
import sqlite3
import time
from contextlib import closing

import pytest

from rankmem_collector.history.database import FILE_NAME
from rankmem_collector.history.store import Store
from support.host import PYTHON, TESTS
from support.records import KEEP, ids, padding, play, record, recorded, store_in
from support.waiting import wait_for

PAGE = 4096


def writer(host, folder, name, padding_bytes, how_many):
    return host.start(PYTHON, "-m", "support.records", folder, name, str(padding_bytes), str(how_many), cwd=TESTS)


def stored_by(process):
    return set(re.findall(r"stored (\S+)\.", process.output))


def assert_whole(folder, padding_bytes):
    store = store_in(folder)
    for entry in store.entries():
        assert store.get(entry["record_id"]).job["padding"] == padding(entry["job_id"], padding_bytes)
    with closing(sqlite3.connect(folder / FILE_NAME)) as connection:
        assert connection.execute("PRAGMA integrity_check").fetchall() == [("ok",)]


def test_kill_9_during_writes_loses_nothing_that_was_stored(bare_host, data_dir):
    chance, journal = random.Random(1), data_dir / f"{FILE_NAME}-journal"
    stored, kills, kills_in_a_write = set(), 0, 0
    while kills_in_a_write < 6:
        kills += 1
        assert kills < 200, "no kill came in the middle of a write"
        process = writer(bare_host, data_dir, f"writer{kills}", 20_000, 10**6)
        process.says("stored")
        while not journal.exists():
            assert process.poll() is None, process.output
        time.sleep(chance.uniform(0, 0.0005))
        process.kill()
        process.wait()
        kills_in_a_write += journal.exists()
        stored |= stored_by(process)
        assert stored <= set(ids(store_in(data_dir)))
    assert_whole(data_dir, 20_000)


def test_several_processes_make_and_share_one_file(bare_host, data_dir):
    processes = [writer(bare_host, data_dir, f"writer{number}", 2000, 25) for number in range(5)]
    wait_for(lambda: store_in(data_dir).entries() and all(each.poll() is not None for each in processes), "the writers")
    assert [each.returncode for each in processes] == [0] * 5, [each.output for each in processes]
    assert len(ids(store_in(data_dir))) == 125
    assert_whole(data_dir, 2000)


def test_a_full_disk_stops_no_alert_and_the_job_is_stored_once_there_is_room(bare_host, data_dir, rankmem):
    store_in(data_dir).save(record("earlier", at=time.time() - 3600, padding_bytes=3000), KEEP)
    collector = bare_host.collector()
    limit_bytes = (data_dir / FILE_NAME).stat().st_size
    resource.prlimit(collector.process.pid, resource.RLIMIT_FSIZE, (limit_bytes, resource.RLIM_INFINITY))
    play(collector, recorded("leak"))
    play(collector, recorded("fragment"), node="another")
    wait_for(lambda: collector.series("rankmem_history_failed_writes_total")[0].value >= 2, "two failed writes")
    assert collector.series("rankmem_history_writable")[0].value == 0
    assert len(collector.series("rankmem_alert", alert="OutOfMemory")) == 2
    assert collector.process.output.count("history is not being kept") == 1
    assert "earlier" in ids(store_in(data_dir))
    assert len(rankmem("jobs", "--json", "--collector", collector.target).json["jobs"]) == 3

    resource.prlimit(collector.process.pid, resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)
    outcomes = ["finished", "oom", "oom"]
    wait_for(lambda: sorted(each["outcome"] for each in store_in(data_dir).entries()) == outcomes, "both to be stored")
    wait_for(lambda: collector.series("rankmem_history_writable")[0].value == 1, "the metric to recover")


@pytest.fixture(scope="module")
def thirty_jobs(tmp_path_factory):
    """The bytes of a file with rows of every size, and its records."""
    folder = tmp_path_factory.mktemp("thirty")
    records = [record(f"job{number}", padding_bytes=number * 400) for number in range(30)]
    for each in records:
        store_in(folder).save(each, KEEP)
    return (folder / FILE_NAME).read_bytes(), records


def after_damage(folder, data, records):
    """Uses a damaged file as a collector would. Returns how many of `records` are left, and what was said."""
    folder.mkdir(exist_ok=True)
    (folder / FILE_NAME).write_bytes(data)
    said = []
    store = Store(folder, said.append)
    store.entries()
    found = [store.get(each.record_id) for each in records]
    store.save(record("afterwards"), KEEP)
    assert "afterwards" in ids(store)
    assert all(store.get(each.record_id) for each in found if each)
    assert all(each is None or each.job == original.job for each, original in zip(found, records, strict=True))
    assert len(said) == len(list(folder.glob("*.damaged-*"))) <= 1
    return sum(each is not None for each in found), said


@pytest.mark.parametrize(
    ("damage", "at_least"),
    [
        (lambda data: bytes(100) + data[100:], 30),
        (lambda data: bytes(6 * PAGE) + data[6 * PAGE :], 30),
        (lambda data: data.replace(b"CREATE TABLE jobs", b"CREATE TABLE \xff\xfeb("), 30),
        (lambda data: data.replace(b"timeline BLOB", b"timelime BLOB"), 30),
        (lambda data: data[: 3 * PAGE] + data[3 * PAGE : 4 * PAGE].replace(b"job17", b"job99") + data[4 * PAGE :], 30),
        (lambda data: data[: len(data) // 2 + 17], 17),
        (lambda data: data[: -3 * PAGE] + b"\xff" * PAGE + data[-2 * PAGE :], 27),
        (lambda data: b"notes that were saved over it\n", 0),
    ],
    ids=[
        "header",
        "schema and indexes",
        "table's name",
        "column's name",
        "a key",
        "cut short",
        "one page",
        "overwritten",
    ],
)
def test_a_damaged_file_is_set_aside_and_salvaged(tmp_path, thirty_jobs, damage, at_least):
    data, records = thirty_jobs
    left, said = after_damage(tmp_path, damage(data), records)
    assert left >= at_least
    (aside,) = tmp_path.glob("*.damaged-*")
    assert aside.read_bytes() == damage(data)
    assert f"salvaged {left} jobs, and kept it as {aside}" in said[0]


@pytest.mark.parametrize("change", ["as_of = 1.5", "size_bytes = 1 << 40", "as_of = 'x'"])
def test_a_damaged_age_or_size_does_not_make_retention_delete_jobs(tmp_path, thirty_jobs, change):
    data, records = thirty_jobs
    (tmp_path / FILE_NAME).write_bytes(data)
    with closing(sqlite3.connect(tmp_path / FILE_NAME)) as connection, connection:
        connection.execute(f"UPDATE jobs SET {change} WHERE stem = 'job20'")
    _, said = after_damage(tmp_path, (tmp_path / FILE_NAME).read_bytes(), records)
    assert "salvaged 30 jobs" in said[0]
    assert len(ids(store_in(tmp_path))) == 31


def test_random_damage_costs_only_the_jobs_that_it_hit(tmp_path, thirty_jobs):
    data, records = thirty_jobs
    for seed in range(40):
        chance, damaged = random.Random(seed), bytearray(data)
        at = chance.randrange(len(data) // PAGE) * PAGE + chance.choice([0, 3, 8, chance.randrange(100, PAGE - 8)])
        damaged[at : at + 8] = chance.randbytes(8)
        left, _ = after_damage(tmp_path / str(seed), bytes(damaged), records)
        assert left >= 30 - 4, seed  # the most rows that share a page


def test_a_collector_on_a_damaged_file_says_so_once_and_goes_on(bare_host, data_dir, thirty_jobs, rankmem):
    data_dir.mkdir()
    (data_dir / FILE_NAME).write_bytes(bytes(PAGE) + thirty_jobs[0][PAGE:])
    collector = bare_host.collector()
    play(collector, recorded("fragment"))
    collector.process.says("was damaged .*salvaged 30 jobs")
    assert len(rankmem("jobs", "--json", "--collector", collector.target).json["jobs"]) == 31
    assert collector.series("rankmem_history_damaged_files_total")[0].value == 1
    assert collector.process.output.count("was damaged") == 1
