"""Serves the agents' streams."""

import logging
import math
from collections.abc import AsyncIterator, Iterator
from typing import Any

import grpc
from google.protobuf.message import DecodeError

from rankmem_collector.access import Gate
from rankmem_collector.health import Health
from rankmem_collector.intake import Intake
from rankmem_collector.state.fleet import SILENT_SECONDS, Fleet
from rankmem_proto import rpc
from rankmem_proto.trust import Role
from rankmem_proto.v1.collector_pb2 import NodeReport

log = logging.getLogger(__name__)

LABEL_LIMIT = 255  # characters; more than any agent sends


def ingest_service(fleet: Fleet, health: Health, gate: Gate) -> grpc.GenericRpcHandler:
    async def take_reports(requests: AsyncIterator[bytes], context: Any) -> None:
        await gate.admit(context, Role.AGENT)
        intake, read_at = Intake(fleet, health), fleet.clock()
        with health.streams.track_inprogress():
            async for data in requests:
                if fleet.clock() - read_at > SILENT_SECONDS:
                    # It may have lain in a buffer while we were frozen. On a new stream it comes with its true age.
                    await context.abort(grpc.StatusCode.UNAVAILABLE, "the stream was silent for too long")
                try:
                    report = _parse(data)
                    if intake.passes_over(report):
                        answer = intake.answer_if_due(report)
                    else:
                        await gate.admit(context, Role.AGENT)  # its token may have been withdrawn since
                        _check(report)
                        answer = intake.analyse(report)
                except ValueError as error:
                    health.refused.inc()
                    log.warning("refused the stream from %s: %s", context.peer(), error)
                    await context.abort(grpc.StatusCode.INVALID_ARGUMENT, str(error))
                read_at = fleet.clock()
                if answer is not None:
                    await context.write(answer)

    return rpc.handlers(rpc.COLLECTOR_SERVICE, Report=take_reports)


def _parse(data: bytes) -> NodeReport:
    try:
        return NodeReport.FromString(data)
    except DecodeError:
        raise ValueError("a message is not a NodeReport") from None


def _check(report: NodeReport) -> None:
    if not report.node:
        raise ValueError("a report needs a node")
    times = [report.monotonic_seconds, report.at, *(event.oom.at for rank in report.ranks for event in rank.ooms)]
    if not all(map(math.isfinite, times)) or not report.age_seconds >= 0:
        raise ValueError("a report's times must be numbers")
    if not all(rank.identity.process_id and rank.identity.job_id for rank in report.ranks):
        raise ValueError("each rank needs a process_id and a job_id")
    if max(map(len, _labels(report))) > LABEL_LIMIT:  # one long label can make Prometheus drop the whole scrape
        raise ValueError(f"a name is longer than {LABEL_LIMIT} characters")


def _labels(report: NodeReport) -> Iterator[str]:
    yield report.node
    for card in report.cards.cards:
        yield from (card.uuid, card.name)
    for rank in report.ranks:
        identity = rank.identity
        yield from (rank.user, identity.job_id, identity.program, identity.account, identity.namespace)
        yield from (card.gpu_uuid for card in rank.cards)
