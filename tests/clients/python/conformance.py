"""Runs Schemathesis with all its checks against a node's own OpenAPI document. It writes in the working directory.

conformance.py ADDRESS [OPTION]...
"""

import json
import sys
import urllib.request
from pathlib import Path
from typing import Any

import schemathesis
from schemathesis.cli import schemathesis as command

SETTINGS = """
# With `--checks all` instead, the exception below would be overridden.
[checks]
enabled = true

# A schema cannot say which times, settings or offsets are valid.
[checks.positive_data_acceptance]
expected-statuses = ["2xx", "404", "409", "416", "422"]

[checks.negative_data_rejection]
expected-statuses = ["400", "404", "409", "413", "416", "422"]

# Only a deleted topic can be restored, so one that has just been created is rightly not found.
[[operations]]
include-path = "/v1/topics/{topic}/restore"
checks.ensure_resource_availability.enabled = false
"""

# The name of each topic that has been created, by its id.
TOPIC_NAMES: dict[str, str] = {}


@schemathesis.hook
def after_call(
    _context: schemathesis.HookContext, case: schemathesis.Case[Any], response: schemathesis.Response
) -> None:
    """Remembers the name of each topic that is created."""
    if case.path == "/v1/topics" and response.status_code == 201:
        created = response.json()
        TOPIC_NAMES[created["id"]] = created["name"]


@schemathesis.hook
def before_call(_context: schemathesis.HookContext, case: schemathesis.Case[Any], _options: dict[str, object]) -> None:
    """Corrects two things that the document cannot tell Schemathesis."""
    # It guesses that a path names a new topic by its id, and would report the 404 as a failure.
    topic = case.path_parameters.get("topic")
    if isinstance(topic, str) and topic in TOPIC_NAMES:
        case.path_parameters["topic"] = TOPIC_NAMES[topic]
    # Without a `wait`, a tail would stream forever.
    if case.path.endswith("/tail") and isinstance(case.query, dict):
        case.query.setdefault("wait", "0s")


def main(address: str, options: list[str]) -> None:
    for path, body in (
        ("topics/orders/records", [{"key": "a", "value": "text"}, {"value_base64": "/w==", "headers": [{"key": "h"}]}]),
        ("groups/billing/offsets", {"topic": "orders", "to": "start"}),
    ):
        urllib.request.urlopen(f"http://{address}/v1/{path}", json.dumps(body).encode()).close()
    Path("schemathesis.toml").write_text(SETTINGS)
    options = options or ["--max-examples", "25", "--seed", "1"]
    command(["run", f"http://{address}/openapi.json", "--no-color", *options])


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2:])
