"""Read containers' logs from CloudWatch."""

import re
import time
from collections.abc import Iterator
from datetime import datetime, timezone

from sagemaker_hf_inference.aws.account import Account, CallError, patiently, polls
from sagemaker_hf_inference.aws.api import Fields, given
from sagemaker_hf_inference.core.errors import AwsError

JOBS, ENDPOINTS = "/aws/sagemaker/TransformJobs", "/aws/sagemaker/Endpoints/"  # an endpoint has a group of its own

_LAST_LINES, _MAX_PAGES = 30, 10
_DEFAULT_MINUTES = 60
_LATE_MILLISECONDS = 120_000  # instances send their lines in batches, and so out of order
_CONTROL = re.compile(r"\x1b\[[0-9;]*m|[\x00-\x08\x0b-\x1f\x7f-\x9f]")  # a log may hold what a caller sent


def last_lines(account: Account, group: str, prefix: str, since: datetime | None = None) -> str:
    """The end of the newest log among the instances started `since`, and of SageMaker's own log of its requests.

    Streams are chosen by when they were made. By their last event, which can lag an hour, an old instance would win.
    """
    start, ends = since.timestamp() * 1000 if since else 0, []
    try:
        where = {"logGroupName": group, "logStreamNamePrefix": prefix}
        streams = account.find_all("logs", "describe_log_streams", "logStreams", **where)
        new = sorted((one["creationTime"], one["logStreamName"]) for one in streams if one["creationTime"] >= start)
        for stream in {name.endswith("/data-log"): name for _, name in new}.values():
            ends += [f"The last lines of {group} {stream}:", *_end_of(account, group, stream)]
    except CallError as error:
        return f"Its log, {group}, cannot be read. {error}"
    return "\n".join(ends) or f"No new instance wrote to {group}. Check the image, the role and the network."


def _end_of(account: Account, group: str, stream: str) -> list[str]:
    events: list[Fields] = []
    token = None
    for _ in range(_MAX_PAGES):  # a page may be short, or empty, with more before it
        which = given(logGroupName=group, logStreamName=stream, nextToken=token)
        page = account.find("logs", "get_log_events", limit=_LAST_LINES, **which)
        events[:0] = page.get("events", [])
        if len(events) >= _LAST_LINES or page.get("nextBackwardToken") == token:
            break
        token = page.get("nextBackwardToken")
    return [printable(event["message"]) for event in events[-_LAST_LINES:]]


def lines(account: Account, name: str, minutes: float | None, *, follow: bool) -> Iterator[str]:
    """The lines of all instances of an endpoint or a batch job, in order of time."""
    where = _place_of(account, name)
    minutes = minutes or (None if where["logGroupName"] == JOBS else _DEFAULT_MINUTES)
    start = max(0, int((time.time() - 60 * minutes) * 1000)) if minutes else 0
    seen: dict[str, int] = {}

    def events() -> Iterator[Fields]:
        return account.find_all("logs", "filter_log_events", "events", startTime=start, **where)

    for number in polls(None if follow else 1):
        for event in patiently(lambda: list(events()), name) if number else events():
            if event["eventId"] not in seen:
                seen[event["eventId"]] = event["timestamp"]
                when = datetime.fromtimestamp(event["timestamp"] / 1000, timezone.utc)
                instance = event["logStreamName"].partition("/")[2] or event["logStreamName"]
                yield f"{when:%Y-%m-%dT%H:%M:%SZ} {instance} {printable(event['message'])}"
        start = max(start, max(seen.values(), default=0) - _LATE_MILLISECONDS)
        seen = {event: when for event, when in seen.items() if when >= start}


def _place_of(account: Account, name: str) -> Fields:
    """The log group and streams for a name. A log outlasts its endpoint, and one that is starting has none yet."""
    of_endpoint = {"logGroupName": ENDPOINTS + name}
    for where in (of_endpoint, {"logGroupName": JOBS, "logStreamNamePrefix": f"{name}/"}):
        if account.find("logs", "describe_log_streams", limit=1, **where).get("logStreams"):
            return where
    if account.describe("Endpoint", name):
        return of_endpoint
    raise AwsError(f"No endpoint or batch job {name} has a log in {account.region}. Check the name and --region.")


def printable(text: str) -> str:
    return _CONTROL.sub("", text).rstrip()
