"""Serves the agents' streams."""

import logging
from collections.abc import AsyncIterator
from typing import Any

import grpc
from google.protobuf.message import DecodeError

from rankmem_collector.access import Gate
from rankmem_collector.ingest.lateness import Lateness
from rankmem_collector.ingest.stream import Stream
from rankmem_collector.metrics.health import Health
from rankmem_collector.state.fleet import SILENT_SECONDS, Fleet
from rankmem_proto import rpc
from rankmem_proto.trust import Role

log = logging.getLogger(__name__)


def intake_service(fleet: Fleet, health: Health, gate: Gate) -> grpc.GenericRpcHandler:
    lateness = Lateness()

    async def take_reports(requests: AsyncIterator[bytes], context: Any) -> None:
        await gate.admit(context, Role.AGENT)
        stream, read_at = Stream(fleet, health, lateness), fleet.clock()
        with health.streams.track_inprogress():
            async for data in requests:
                if fleet.clock() - read_at > SILENT_SECONDS:
                    # It may have lain in a buffer while we were frozen. On a new stream it comes with its true age.
                    await context.abort(grpc.StatusCode.UNAVAILABLE, "the stream was silent for too long")
                try:
                    glance = stream.glance(data)
                    if glance and stream.can_pass_over(glance):
                        answer = stream.pass_over(glance)
                    else:
                        await gate.admit(context, Role.AGENT)  # its token may have been withdrawn since
                        answer = stream.analyse(data, glance)
                except (DecodeError, ValueError) as error:
                    reason = "a message is not a NodeReport" if isinstance(error, DecodeError) else str(error)
                    health.refused.inc()
                    log.warning("refused the stream from %s: %s", context.peer(), reason)
                    await context.abort(grpc.StatusCode.INVALID_ARGUMENT, reason)
                read_at = fleet.clock()
                if answer is not None:
                    await context.write(answer)

    return rpc.handlers(rpc.COLLECTOR_SERVICE, Report=take_reports)
