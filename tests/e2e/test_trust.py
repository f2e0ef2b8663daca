"""TLS, tokens and limits, on real collectors."""

import codecs
import http.client
import json
import re
import shutil
import ssl
import subprocess
from urllib.parse import urlsplit

import grpc
import psutil
import pytest
import yaml
from grpc_health.v1 import health_pb2, health_pb2_grpc
from hypothesis import given
from hypothesis import strategies as st

from rankmem_client.client import Client
from rankmem_client.members import Directory
from rankmem_proto import rpc
from rankmem_proto.address import Address, SetupError
from rankmem_proto.credentials import Tls, Tokens
from rankmem_proto.trust import NO_CREDENTIALS, ClientTrust, Role, ServerTrust, digest
from rankmem_proto.v1.collector_pb2 import NodeReport
from rankmem_proto.v1.query_pb2 import JobsRequest
from support import prometheus
from support.certificates import Certificates, documented
from support.host import RANKMEM
from support.programs import free_address
from support.rank import Rank
from support.waiting import wait_for

OK, UNAUTHENTICATED, DENIED, UNAVAILABLE = (
    getattr(grpc.StatusCode, name) for name in ("OK", "UNAUTHENTICATED", "PERMISSION_DENIED", "UNAVAILABLE")
)


@pytest.fixture
def certs(bare_host):
    return Certificates(bare_host.folder / "certs")


def get(url, context=None, **headers):
    parts = urlsplit(url)
    if parts.scheme == "https":
        connection = http.client.HTTPSConnection(parts.netloc, context=context, timeout=60)
    else:
        connection = http.client.HTTPConnection(parts.netloc, timeout=60)
    connection.request("GET", f"{parts.path}?{parts.query}", headers=headers)
    reply = connection.getresponse()
    reply.text = reply.read().decode()
    connection.close()
    return reply


def bearer(token):
    return {"Authorization": f"Bearer {token}"}


def refusals(page):
    found = re.findall(r'rankmem_collector_refusals_total\{reason="(\w+)"\} (\S+)', page.text)
    return {reason: float(count) for reason, count in found if float(count)}


def member_at(collector):
    return Directory([Address.parse(collector.target)]).members()[0]


def reporting(collector, trust):
    member = member_at(collector)
    with member.blocking_channel(trust) as channel:
        report = rpc.caller(channel, rpc.COLLECTOR_SERVICE, "Report")
        call = report(iter([NodeReport(node="n", leaving=True)]), 60, member.metadata(trust))
        try:
            list(call)
        except grpc.RpcError as error:
            return error.code()
    return OK


def reading(collector, trust):
    """Why it cannot, or None."""
    try:
        Client(collector=collector.target, trust=trust).jobs(JobsRequest(), 60)
    except SetupError as error:
        return str(error)
    return None


def scrapes(host, monkeypatch, url, **added):
    settings = yaml.safe_load(prometheus.CONFIGURATION.read_text())
    settings["scrape_configs"][0] |= added
    changed = host.folder / "scrape.yml"
    changed.write_text(yaml.safe_dump(settings))
    monkeypatch.setattr(prometheus, "CONFIGURATION", changed)
    return prometheus.Prometheus(host, url)


def test_with_mutual_tls_a_job_is_watched_and_scraped_and_strangers_are_refused(bare_host, certs, monkeypatch):
    collector = bare_host.collector(*certs.mutual("collector"))
    scrape = yaml.safe_load(re.sub(r"\w+\.(pem|key|token)", rf"{certs.folder}/\g<0>", documented("yaml")))
    server = scrapes(bare_host, monkeypatch, collector.url, **scrape)
    bare_host.agent(collector, *certs.mutual("agent"))
    rank = Rank(bare_host, job_id="secret")
    wait_for(lambda: rank.visible_jobs() == ["secret"], "the relay to show the job")
    listed = bare_host.finish(RANKMEM, "jobs", "--json", "--collector", collector.target, *certs.mutual("reader"))
    assert [job["job_id"] for job in json.loads(listed.stdout)["jobs"]] == ["secret"]

    assert reporting(collector, certs.trust("agent")) == OK
    assert reporting(collector, certs.trust("reader")) == DENIED
    assert reporting(collector, certs.trust()) == reporting(collector, NO_CREDENTIALS) == UNAVAILABLE
    other = Certificates(bare_host.folder / "other")
    assert "not from the CA in --tls-ca" in reading(collector, other.trust("agent"))
    forged = ClientTrust(Tls(*other.own("agent")[1::2], certs.ca))
    assert "a client certificate from its CA" in reading(collector, forged)
    assert "it may need TLS" in reading(collector, NO_CREDENTIALS)

    assert get(f"{collector.url}/healthz", certs.context()).status == 200
    assert {get(collector.url + path, certs.context()).status for path in ("/", "/metrics", "/api/jobs")} == {401}
    other.ca = certs.ca
    with pytest.raises((ssl.SSLError, ConnectionError)):
        get(f"{collector.url}/metrics", other.context("agent"))
    page = get(f"{collector.url}/metrics", certs.context("reader"))
    assert refusals(page) == {"not_an_agent": 1, "unauthenticated": 3}
    server.shows('rankmem_job_info{job_id="secret"}')
    assert "refused 127.0.0.1: a reader cannot report" in collector.process.output
    assert "Traceback" not in collector.process.output


def test_tokens_tell_agents_from_readers_and_are_changed_with_no_restart(bare_host, certs):
    collector = bare_host.collector(*certs.token_flags())
    old, reader = certs.token("agent"), certs.token("reader")
    agents_file = shutil.copy(certs.token_file("agent"), bare_host.folder / "token")
    agent = bare_host.agent(collector, "--token-file", agents_file)
    agent.says("reporting to the collector")

    def showing(token):
        return ClientTrust(token=Tokens(token))

    assert [reporting(collector, each) for each in (showing(old), showing(reader))] == [OK, DENIED]
    assert reporting(collector, showing("wrong")) == reporting(collector, NO_CREDENTIALS) == UNAUTHENTICATED
    assert reading(collector, showing(old)) is reading(collector, showing(reader)) is None
    assert "it needs a token" in reading(collector, NO_CREDENTIALS)
    assert "the token is wrong" in reading(collector, showing(reader[:-1]))
    with grpc.insecure_channel(collector.target, [("grpc.enable_http_proxy", 0)]) as channel:
        assert health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest(), timeout=60).status == 1

    api = f"{collector.url}/api/jobs"
    assert [get(api, **each).status for each in ({}, bearer("wrong"), bearer("é"), bearer(reader))] == [
        401,
        401,
        401,
        200,
    ]
    cookie = get(f"{collector.url}/?token={reader}").headers["Set-Cookie"]
    assert "HttpOnly" in cookie
    assert reader not in cookie
    assert get(api, Cookie=cookie.partition(";")[0]).status == 200
    assert get(api, Cookie=cookie.partition(";")[0][:-1]).status == get(f"{api}?token=wrong").status == 401

    certs.token_file("agent").write_text("next+token\n")
    agent.says("refuses: the token is wrong")  # its open stream was ended
    rank = Rank(bare_host, job_id="meanwhile")
    agents_file.write_text("next+token\n")
    wait_for(lambda: "meanwhile" in get(f"{api}?token=next+token").text, "the agent to catch up")
    assert rank.visible_jobs() == ["meanwhile"]
    assert not re.search(f"{old}|{reader[:-1]}|next.token", collector.process.output + agent.output)


def test_renewed_certificates_are_taken_up_on_both_sides(bare_host, certs):
    collector = bare_host.collector(*certs.mutual("collector"))
    before = Certificates(bare_host.folder / "before")
    shutil.copytree(certs.folder, before.folder, dirs_exist_ok=True)
    renewed = Certificates(bare_host.folder / "renewed")  # under another CA
    agent_files = Certificates(bare_host.folder / "agent")  # under a third, which no one else knows
    agent = bare_host.agent(collector, *agent_files.mutual("agent"))
    agent.says("not from the CA")

    shutil.copy(renewed.folder / "collector.key", certs.folder)  # half of a renewal changes nothing
    wait_for(
        lambda: not reading(collector, before.trust("reader")) and "is not the key of" in collector.process.output,
        "a warning",
    )
    assert get(f"{collector.url}/metrics", before.context("reader")).status == 200

    for folder in (certs.folder, agent_files.folder):
        shutil.copytree(renewed.folder, folder, dirs_exist_ok=True)
    agent.says("reporting to the collector")
    assert get(f"{collector.url}/metrics", renewed.context("reader")).status == 200
    before.ca = renewed.ca
    assert reporting(collector, before.trust("agent")) == UNAVAILABLE
    with pytest.raises((ssl.SSLError, ConnectionError)):
        get(f"{collector.url}/metrics", before.context("reader"))

    certs.renew()  # the recipe again, under the same CA
    port = urlsplit(collector.url).port
    served = (certs.folder / "collector.pem").read_text()
    wait_for(lambda: ssl.get_server_certificate(("127.0.0.1", port)) == served, "the new certificate")
    assert reading(collector, renewed.trust("reader")) is None


def test_a_certificate_must_have_the_name_that_was_asked_for(bare_host):
    certs = Certificates(bare_host.folder / "certs", names="DNS:localhost")
    collector = bare_host.collector(*certs.own("collector"), env={"RANKMEM_AGENT_TOKEN": "for-agents"})
    trust = certs.trust(token="for-agents")
    assert "does not have the name 127.0.0.1" in reading(collector, trust)
    collector.target = collector.target.replace("127.0.0.1", "localhost")
    assert reading(collector, trust) is None
    assert reporting(collector, certs.trust("agent")) == UNAUTHENTICATED  # with no --tls-ca it proves nothing


def test_an_open_collector_answers_only_to_local_names(bare_host):
    collector = bare_host.collector()
    for name, status in {"localhost:8080": 200, "[::1]:1": 200, "127.0.0.1": 200, "localhost.example:80": 403}.items():
        assert get(f"{collector.url}/api/jobs", Host=name).status == status
    assert refusals(get(f"{collector.url}/metrics")) == {"foreign_host": 1}
    assert "does not use TLS" in reading(collector, Certificates(bare_host.folder / "certs").trust())


@pytest.mark.parametrize(
    ("flags", "says"),
    [
        ("--listen 0.0.0.0:0", "would be open to other machines"),
        ("--http 0.0.0.0:0 --tls-cert collector.pem --tls-key collector.key", "would be open to other machines"),
        ("--listen 0.0.0.0:0 --agent-token-file agent.token", "would be open to other machines"),
        ("--reader-token-file reader.token", "no agent could report"),
        ("--agent-token-file agent.token --reader-token-file agent.token", "a reader could report"),
        ("--tls-ca ca.pem", "needs --tls-cert and --tls-key"),
    ],
)
def test_a_collector_does_not_start_unprotected(bare_host, certs, flags, says):
    local = ["--listen", "127.0.0.1:0", "--http", "127.0.0.1:0"]
    result = bare_host.finish(RANKMEM, "collector", *local, *flags.split(), cwd=certs.folder, timeout=60)
    assert result.returncode
    assert re.fullmatch(f"rankmem: .*{says}.*\n", result.stderr)


def test_what_may_leave_loopback(certs):
    tls, tokens = Tls(*certs.own("collector")[1::2], None), Tokens("t")
    assert ServerTrust(tls, tokens).may_leave_loopback
    assert ServerTrust(Tls(tls.cert, tls.key, certs.ca)).may_leave_loopback
    assert ServerTrust(insecure=True).may_leave_loopback
    for host in ("192.0.2.1", "collector.example", "localhost.example", "0.0.0.0"):  # nothing is sent
        with pytest.raises(SetupError, match="in the clear"):
            ClientTrust(token=tokens).check([Address(host, 1)])
        ClientTrust(token=tokens, insecure=True).check([Address(host, 1)])
        certs.trust(token="t").check([Address(host, 1)])
    ClientTrust(token=tokens).check(Address.parse_list("localhost:1,127.0.0.2:1,[::1]:1"))


def test_a_certificate_stands_in_only_for_tokens_that_were_not_given(certs):
    tls, agents, readers = Tls(*certs.mutual("collector")[1::2]), Tokens("a"), Tokens("r")

    def roles(*tokens):
        return [ServerTrust(tls, *tokens).role(None, units) for units in ([], ["staff", "Reader"], None)]

    assert roles(None, None) == [Role.AGENT, Role.READER, Role.NONE]
    assert roles(agents, None) == [Role.READER, Role.READER, Role.NONE]
    assert roles(None, readers) == [Role.AGENT, Role.NONE, Role.NONE]
    assert roles(agents, readers) == [Role.NONE] * 3
    assert ServerTrust(tls, None, readers).role(digest("r"), []) == Role.READER


ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-32"]


@pytest.mark.parametrize(
    "saved",
    [b"a\nb", b"a\r\nb\r\n", b"a\rb\r", codecs.BOM_UTF8 + b"a\nb\n", "a\r\nb\r\n".encode("utf-16"), b"\n a \n\n\tb\n"],
)
def test_tokens_are_read_however_they_were_saved(tmp_path, saved):
    (tmp_path / "token").write_bytes(saved)
    assert Tokens(tmp_path / "token").current() == ("a", "b")


@given(st.text(st.characters(min_codepoint=0x21, max_codepoint=0x7E), min_size=1), st.sampled_from(ENCODINGS))
def test_no_token_is_mistaken_for_text_in_another_encoding(tmp_path, token, encoding):
    (tmp_path / "token").write_bytes(token.encode(encoding))
    assert Tokens(tmp_path / "token").current() == (token,)


@pytest.mark.parametrize(("encoding", "line_end"), [("utf-16", "\r\n"), ("utf-8-sig", "\r"), ("cp1252", " \n  ")])
def test_certificates_and_keys_work_however_they_were_saved(bare_host, certs, encoding, line_end):
    context, reader = certs.context("reader"), certs.trust("reader")
    reader.pems()  # read before the files change
    for name in ("collector.pem", "collector.key", "ca.pem"):
        text = "subject=Zürich\n" + (certs.folder / name).read_text()
        (certs.folder / name).write_bytes(text.replace("\n", line_end).encode(encoding))
    collector = bare_host.collector(*certs.mutual("collector"))
    assert reading(collector, reader) is None
    assert get(f"{collector.url}/metrics", context).status == 200


def test_a_bad_file_gets_one_line_that_repeats_no_secret(certs):
    folder = certs.folder
    for content in (b"", b"\n", b"two secret words", b"secret\xff", b"secret" * 1000):
        (folder / "bad").write_bytes(content)
        with pytest.raises(SetupError, match=r"^cannot use \S+/bad: (?!.*secret).*$"):
            Tokens(folder / "bad").current()
    locking = ["openssl", "pkey", "-in", "agent.key", "-aes128", "-passout", "pass:word", "-out", "locked.key"]
    subprocess.run(locking, cwd=folder, check=True)
    for names, says in {
        ("agent.pem", None, None): "go together",
        ("agent.pem", "reader.key", None): "is not the key of",
        ("agent.key", "agent.pem", None): "holds no certificate",
        ("agent.pem", "locked.key", None): "has a passphrase",
        (None, None, "agent.token"): "holds no certificate",
        (None, None, "missing"): "No such file",
        (None, None, "."): "Is a directory",
    }.items():
        with pytest.raises(SetupError, match=says):
            Tls(*(name and folder / name for name in names)).current()


def test_run_guards_its_pages_with_the_token_in_their_address(bare_host):
    run = bare_host.start(RANKMEM, "run", "--", "sleep", "300")
    page, metrics = run.says(r"the page is at (\S+) and metrics are at (\S+)\n").groups()
    assert [get(url).status for url in (page, metrics, metrics.partition("?")[0], metrics[:-1])] == [200, 200, 401, 401]
    ports = {each.laddr.port for each in psutil.Process(run.pid).net_connections() if each.status == "LISTEN"}
    (grpc_port,) = ports - {urlsplit(page).port}
    run.target = f"127.0.0.1:{grpc_port}"
    for trust in (NO_CREDENTIALS, ClientTrust(token=Tokens(page.partition("=")[2]))):
        assert reporting(run, trust) == UNAUTHENTICATED
        assert "refuses" in reading(run, trust)


def test_run_is_scraped_with_a_fixed_token_that_neither_the_log_nor_the_job_gets(bare_host, monkeypatch):
    address = free_address()
    env = {"RANKMEM_TOKEN": "my-own-token", "RANKMEM_AGENT_TOKEN": "my-own-other"}
    run = bare_host.start(RANKMEM, "run", "--http", address, "--", "sh", "-c", "env; echo started; sleep 300", env=env)
    server = scrapes(bare_host, monkeypatch, f"http://{address}", authorization={"credentials": "my-own-token"})
    run.says("(?m)^started")
    server.shows("rankmem_node_sample_age_seconds")
    assert get(f"http://{address}/metrics").status == 401
    assert "RANKMEM_RUN_ID" in run.output
    assert "my-own" not in run.output


def test_a_job_runs_though_its_credentials_are_bad(bare_host):
    flags = ["--collector", "127.0.0.1:1", "--token-file", "missing"]
    result = bare_host.finish(RANKMEM, "run", *flags, "--", "sh", "-c", "exit 7")
    assert result.returncode == 7
    assert "runs unwatched: cannot read missing" in result.stderr
