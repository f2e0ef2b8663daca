"""The page as one file, which works offline."""

import html
import json
from collections.abc import Sequence

from rankmem_collector.history.records import Document


def one_file(jobs: Sequence[Document]) -> str:
    return f"<!doctype html><title>rankmem</title><pre>{html.escape(json.dumps({'jobs': jobs}, indent=2))}</pre>"
