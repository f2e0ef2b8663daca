"""Answers questions about jobs."""

import asyncio
import json
import time
from importlib import metadata
from typing import Any

import grpc

from rankmem_collector.access import Gate
from rankmem_collector.history.keeper import History
from rankmem_collector.state import decode
from rankmem_collector.state.fleet import Fleet
from rankmem_collector.state.reports import Document, job_document
from rankmem_proto import rpc
from rankmem_proto.v1.query_pb2 import (
    DescribeRequest,
    Description,
    JobsReply,
    JobsRequest,
    RecordReply,
    RecordRequest,
    RecordsReply,
    RecordsRequest,
)


def find_jobs(fleet: Fleet, request: JobsRequest) -> list[Document]:
    return [
        job_document(job, fleet)
        for job in fleet.jobs()
        if request.job_id in ("", job.job_id)
        and (not request.run_id or request.run_id in job.run_ids)
        and (not request.HasField("uid") or request.uid == job.uid)
    ]


def query_service(fleet: Fleet, history: History, http_url: str, gate: Gate) -> grpc.GenericRpcHandler:
    async def describe(request: DescribeRequest, context: Any) -> Description:
        return Description(version=metadata.version("rankmem"), http_url=http_url, at=time.time())

    async def list_jobs(request: JobsRequest, context: Any) -> JobsReply:
        return JobsReply(jobs=[json.dumps(document) for document in find_jobs(fleet, request)])

    async def list_records(request: RecordsRequest, context: Any) -> RecordsReply:
        entries, problem = await history.entries(decode.known(request, "uid"), request.limit or None)
        return RecordsReply(entries=await asyncio.to_thread(lambda: list(map(json.dumps, entries))), problem=problem)

    async def get_record(request: RecordRequest, context: Any) -> RecordReply:
        record, problem = await history.record(request.record_id, decode.known(request, "uid"))
        if record is None:
            return RecordReply(problem=problem)
        job = await asyncio.to_thread(lambda: json.dumps(record.document(with_timeline=request.with_timeline)))
        return RecordReply(job=job, problem=problem)

    methods: dict[str, Any] = {
        "Describe": describe,
        "ListJobs": list_jobs,
        "ListRecords": list_records,
        "GetRecord": get_record,
    }
    return rpc.handlers(rpc.QUERY_SERVICE, **{name: gate.for_readers(method) for name, method in methods.items()})
