"""The Compose file and the Dockerfile, as far as they go with no container engine."""

import json
import os
import re
import subprocess
from pathlib import Path

import psutil
import pytest
import yaml

from support.containers import CHECKOUT, ENTRYPOINT, IMAGE_UID, TRAIN, Engine, program, unknown_settings
from support.host import fetch
from support.programs import require
from support.prometheus import DEPLOY
from support.sandbox import Sandbox

COMPOSE = DEPLOY / "compose/compose.yaml"
DEBIANS_PROGRAMS = {"prometheus": "prometheus", "alertmanager": "prometheus-alertmanager"}
NOBODY = 65534  # whom their images run as


def compose_config(text):
    command = [
        program("docker-compose"),
        f"--project-directory={COMPOSE.parent}",
        "--file=-",
        "config",
        "--format=json",
    ]
    return subprocess.run(command, input=text, capture_output=True, text=True)


@pytest.fixture(scope="module")
def services():
    result = compose_config(COMPOSE.read_text())
    assert (result.returncode, result.stderr) == (0, "")
    return json.loads(result.stdout)["services"]


def test_compose_would_refuse_a_misspelt_field():
    assert "cgroups" in compose_config(COMPOSE.read_text().replace("cgroup:", "cgroups:")).stderr


def test_the_commands_have_each_flag_and_variable(services):
    for name in ("agent", "collector"):
        assert unknown_settings(services[name]["command"], services[name].get("environment", ())) == []
    assert unknown_settings(["agent", "--colector=a:1"], ["RANKMEM_NOD"]) == ["--colector", "RANKMEM_NOD"]


def test_grafana_is_on_loopback_and_has_its_dashboards_where_it_looks(services):
    grafana = services["grafana"]
    assert grafana["environment"]["GF_SERVER_HTTP_ADDR"] == "127.0.0.1"
    mounted = {volume["target"]: Path(volume["source"]) for volume in grafana["volumes"]}
    assert all(any(folder.iterdir()) for folder in mounted.values())
    [file] = mounted["/etc/grafana/provisioning/dashboards"].iterdir()
    [provider] = yaml.safe_load(file.read_text())["providers"]
    assert mounted[provider["options"]["path"]] == CHECKOUT / "grafana/dashboards"


def start(engine, name, service):
    uid = NOBODY if name in DEBIANS_PROGRAMS else IMAGE_UID
    mounts = []
    for volume in service["volumes"]:
        source = f"/run/volumes/{volume['source']}" if volume["type"] == "volume" else volume["source"]
        if not (folder := engine.sandbox.path(source)).exists():
            folder.mkdir(parents=True)
            if volume["type"] == "volume":  # Docker gives it the owner of the image's folder
                os.chown(folder, uid, uid)
        mounts.append((source, volume["target"], volume.get("read_only", False)))
    entrypoint = [DEBIANS_PROGRAMS[name]] if name in DEBIANS_PROGRAMS else service["entrypoint"] or ENTRYPOINT
    command = [word.replace("$$", "$") for word in entrypoint + service["command"]]
    how = {"env": service.get("environment", {}), "capabilities": service.get("cap_add", ())}
    return engine.start(command, mounts=mounts, uid=int(service.get("user", uid)), **how)


def test_the_services_find_each_other_and_listen_on_loopback_alone(bare_host, services):
    require("ss", *DEBIANS_PROGRAMS.values())
    assert all(service["network_mode"] == "host" and "ports" not in service for service in services.values())
    engine = Engine(sandbox := Sandbox(bare_host))
    started = {name: start(engine, name, service) for name, service in services.items() if name != "grafana"}
    started["agent"].says("reporting to")
    started["prometheus"].says("Server is ready")
    started["alertmanager"].says("Listening on")
    env = {"PYTHONPATH": "/opt/rankmem/probe", "RANKMEM_JOB_ID": "train"}
    engine.start(TRAIN, mounts=[("/run/rankmem", "/run/rankmem", True)], env=env, uid=1000)

    assert [job["job_id"] for job in sandbox.shows("rankmem_job_info")] == ["train"]
    assert sandbox.on_its_network(fetch, "http://127.0.0.1:9093/-/ready") == "OK"
    listening = [line.split()[4] for line in sandbox.check("ss", "-Hlntu").splitlines()]
    ports = {re.fullmatch(r"(?:\[::ffff:)?127\.0\.0\.1]?:(\d+)|.*", address)[1] or address for address in listening}
    assert ports == {"9090", "9093", "19470", "19471"}
    [agent] = psutil.Process(started["agent"].pid).children()
    assert agent.uids() == (IMAGE_UID,) * 3


def test_the_build_context_has_all_that_the_wheel_is_made_of():
    ignored, *kept = [line for line in (CHECKOUT / ".dockerignore").read_text().splitlines() if line[:1] != "#"]
    project = (CHECKOUT / "pyproject.toml").read_text()
    wheel = "".join(re.findall(r"^\[tool\.hatch\.build[^\n]*\n(.*?)\n\n", project, re.MULTILINE | re.DOTALL))
    needed = {path.split("/")[0] for path in re.findall(r'(?<!= )"([\w./-]+)"', wheel)} | {
        "pyproject.toml",
        "README.md",
    }
    assert ignored == "*"
    assert {line[1:] for line in kept if line[0] == "!"} == needed
