"""`make check-proto`: the generated code is current, breaks no older peer, and works on the oldest runtime."""

import asyncio
import re
import subprocess
import sys
import tempfile
from importlib import metadata
from pathlib import Path

import baseline

PROTO = baseline.PROTO
sys.path.insert(0, str(PROTO))  # the oldest runtime's environment has no rankmem


def check_this_is_the_oldest_runtime() -> None:
    floors = dict(re.findall(r'"([\w-]+)>=([\d.]+)"', (PROTO.parent / "pyproject.toml").read_text()))
    for name in ("grpcio", "grpcio-health-checking", "protobuf"):
        if metadata.version(name) != floors[name]:
            sys.exit(f"pyproject.toml allows {name} {floors[name]}, but oldest.txt has {metadata.version(name)}")


def check_generated_code_is_current() -> None:
    with tempfile.TemporaryDirectory() as folder:
        protoc = [
            sys.executable,
            "-m",
            "grpc_tools.protoc",
            f"-I{PROTO}",
            f"--python_out={folder}",
            f"--pyi_out={folder}",
        ]
        subprocess.run([*protoc, *PROTO.rglob("*.proto")], check=True)
        fresh, kept = (
            {path.name: path.read_text() for path in Path(root).rglob("*_pb2.py*") if path.suffix != ".pyc"}
            for root in (folder, PROTO)
        )
    if stale := sorted(name for name in {*fresh, *kept} if fresh.get(name) != kept.get(name)):
        sys.exit(f"out of date: {', '.join(stale)}; run `make proto`")


async def check_a_call_works() -> None:
    from rankmem_proto import channels, rpc
    from rankmem_proto.v1 import observation_pb2, query_pb2  # noqa: F401  (the one that rpc does not load)

    async def describe(request: object, context: object) -> query_pb2.Description:
        return query_pb2.Description(version="oldest")

    methods = {method.name: describe for method in rpc.QUERY_SERVICE.methods}
    async with channels.serving(rpc.handlers(rpc.QUERY_SERVICE, **methods), message_limit_bytes=1024) as server:
        port = server.add_insecure_port("127.0.0.1:0")
        await server.start()
        async with channels.async_channel(f"127.0.0.1:{port}") as channel:
            reply = await rpc.caller(channel, rpc.QUERY_SERVICE, "Describe")(query_pb2.DescribeRequest(), timeout=30)
    if reply.version != "oldest":
        sys.exit(f"a call gave {reply}")


if __name__ == "__main__":
    check_this_is_the_oldest_runtime()
    check_generated_code_is_current()
    baseline.check(baseline.current_files())
    asyncio.run(check_a_call_works())
    print("The generated code is current, keeps to the baseline, and works on the oldest grpcio and protobuf.")
