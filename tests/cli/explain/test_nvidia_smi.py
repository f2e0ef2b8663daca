import json

import pytest
from click.testing import CliRunner

from rankmem_cli.commands.explain import explain
from rankmem_core.wording import MIB

GPUS = [(0, 23000, 24000), (1, 12000, 24000)]
PROCESSES = [(0, 4100, 22500), (0, 4101, 500), (1, 4101, 12000)]
GPU_ROW = "|   0  NVIDIA A100-SXM...  On   | 00000000:17:00.0 Off |   On |\n"


def in_mib(size_bytes):
    return None if size_bytes is None else size_bytes / MIB


def gpus(result):
    return [(gpu["index"], in_mib(gpu["used_bytes"]), in_mib(gpu["total_bytes"])) for gpu in result["gpus"]]


def processes(result):
    return [(process["gpu"], process["pid"], in_mib(process["used_bytes"])) for process in result["processes"]]


@pytest.mark.parametrize("names", [["table.txt"], ["query.txt"], ["query.xml"], ["apps.csv", "gpus.csv"]])
def test_every_format_gives_the_same_answer(samples, names):
    result = json.loads(CliRunner().invoke(explain, ["--json", *(str(samples / name) for name in names)]).output)
    assert (gpus(result), processes(result)) == (GPUS, PROCESSES)
    findings = [(finding["name"], finding["gpu"]) for finding in result["findings"]]
    assert findings == [("stray_context", 0), ("imbalance", 0), ("near_full", 0)]


@pytest.mark.parametrize(
    "damage",
    [
        lambda text: " ".join(text.split()),
        lambda text: text.replace("|", " "),
        lambda text: text.replace("|   1  NVIDIA", "[rank2]: step 9\n|   1  NVIDIA"),
        lambda text: text.replace("\n|", "\n"),
        lambda text: text[text.index("|   0  NVIDIA") :],
        lambda text: text[text.index("|  0%") :],
        lambda text: text.replace("00000000:17:00.0", "[redacted]"),
        lambda text: text.replace("N/A  N/A", ""),
        lambda text: text.replace("      C   ", " ").replace("N/A  N/A", ""),
        lambda text: "".join(line for line in text.splitlines(keepends=True) if "MiB" in line),
    ],
)
def test_damaged_and_older_tables(answer, samples, damage):
    result = answer(damage((samples / "table.txt").read_text()))
    assert (gpus(result), processes(result)) == (GPUS, PROCESSES)


@pytest.mark.parametrize("name", ["table.txt", "query.txt", "query.xml", "gpus.csv"])
def test_of_repeated_samples_the_fullest_is_shown(answer, samples, name):
    full = (samples / name).read_text()
    result = answer(full.replace("23000", "9") + full + full.replace("23000", "8"))
    assert gpus(result) == GPUS
    assert "Of 3 nvidia-smi samples" in result["notes"][0]


@pytest.mark.parametrize(("memory", "expected"), [("900MiB / 40960MiB", (0, 900, 40960)), ("N/A", (0, None, None))])
def test_mig_instances_are_not_gpus(answer, memory, expected):
    result = answer(
        f"{GPU_ROW}| N/A  30C  P0  50W / 400W | {memory} | N/A  Default |\n| MIG devices: |\n"
        "|  0    3   0   0  |  880MiB / 19968MiB | 42   0 |  3  0  2  0  0 |\n|  |  4MiB / 32767MiB |  |  |\n"
        "|    0    3    0      77      C   python      870MiB |\n"
    )
    assert (gpus(result), processes(result)) == ([expected], [(0, 77, 870)])


@pytest.mark.parametrize("line_end", ["\n", " "])
def test_windows_and_wsl_rows(answer, line_end):
    text = (
        "|  0  N/A  N/A  20  C+G  C:\\new tools\\run.exe  N/A  |\n|  0  N/A  N/A  21  C  /python3.10  N/A  |\n"
        "|  0  N/A  N/A  22  C+G  Insufficient Permissions  N/A  |\n|  0  N/A  N/A  23  G   N/A   N/A |\n"
        "|  0  24  C  python  Not Supported |\n|  0   Not Supported  |\n"
    )
    result = answer(text.replace("\n|", line_end + "|"))
    assert processes(result) == [(0, pid, None) for pid in range(20, 25)]
    assert result["processes"][0]["name"] == "C:\\new tools\\run.exe"


def test_xml_that_is_cut_short(answer, samples):
    text = (samples / "query.xml").read_text()
    assert gpus(answer(text[: text.rindex("<bar1")])) == GPUS


@pytest.mark.parametrize(
    "text",
    [
        "index, memory.total [MiB], memory.used [MiB]\n0, 24000, 23000\n1, 24000, 12000",
        "Index;Memory Used (MiB);Memory Total (MiB)\n0;23.000;24.000\n1;1,2E+04;24000,0",
        'index,memory.used,memory.total\n0,"23,000 MiB","24,000 MiB"\n1,"12,000 MiB","24,000 MiB"',
        "memory.free [MiB]\tmemory.total [MiB]\n1000\t24000\n12000\t24000",
        "| index | memory.used | memory.total |\n|---|---|---|\n| 0 | 23000 | 24000 |\n| 1 | 12000 | 24000 |",
        "$ nvidia-smi --query-gpu=memory.used,memory.total --format=csv,noheader,nounits\n23000, 24000\n12000, 24000",
        "timestamp, memory.used [MiB], memory.total [MiB]\n2025/01/12 10:00:01.1, 5, 24000\n"
        "2025/01/12 10:00:01.2, 5, 24000\n2025/01/12 10:00:02.1, 23000, 24000\n2025/01/12 10:00:02.2, 12000, 24000",
    ],
)
def test_csv(answer, text):
    assert gpus(answer(text)) == GPUS


def test_csv_with_no_header_is_not_guessed_at(answer):
    result = answer("0, 23000 MiB, 24000 MiB\n")
    assert result["gpus"] == []
    assert "no header" in result["notes"][0]


def test_a_log_and_a_table_in_one_file(answer, samples):
    result = answer((samples / "table.txt").read_text() + (samples / "two_ranks.log").read_text())
    assert (result["cause"], len(result["ooms"]), gpus(result)) == ("capacity", 2, GPUS)
