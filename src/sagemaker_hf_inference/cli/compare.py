"""`sagemaker-hf compare`."""

import os
import sys
from contextlib import AsyncExitStack, ExitStack, closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal
from urllib.parse import urlsplit

from typer import Argument, Option

from sagemaker_hf_inference.cli import call, common
from sagemaker_hf_inference.core.disk import atomic_file
from sagemaker_hf_inference.core.errors import StartupError
from sagemaker_hf_inference.core.progress import progress_bar
from sagemaker_hf_inference.core.settings import Settings

if TYPE_CHECKING:
    from sagemaker_hf_inference.tools.compare.tally import Tally
    from sagemaker_hf_inference.tools.targets import Target

_AGAINST = "A URL, an endpoint's name or a model, for the old answers."


@dataclass(frozen=True)
class _Side:
    kind: Literal["server", "endpoint", "model"]
    name: str
    settings: Settings


@common.with_settings(*common.MODEL_SETTINGS, "csv_column")
def compare(
    target: Annotated[str, Argument(metavar="MODEL_OR_URL", help="A model, a server's URL, or an endpoint's name.")],
    captured: Annotated[str, Argument(help="Captured data or requests: a file, a folder or an s3:// prefix.")],
    against: Annotated[str | None, Option(help=_AGAINST, show_default="the captured ones, or MODEL on torch")] = None,
    report: Annotated[Path | None, Option(metavar="FILE.html", help="Also write a page with plots.")] = None,
    tolerance: Annotated[float | None, Option(min=0, help="For scores.", show_default="0.001; 0.05 in int8")] = None,
    min_cosine: Annotated[
        float | None, Option(min=0, max=1, help="For vectors.", show_default="0.9999; 0.98 in int8")
    ] = None,
    ignore: Annotated[list[str] | None, Option(metavar="FIELD", help="Leave it out. May be repeated.")] = None,
    accept: Annotated[str | None, Option(help="The answers' type.", show_default="as captured, or JSON")] = None,
    clients: Annotated[int, Option(min=1, max=256, help="Requests at once.")] = 4,
    endpoint: call.IsEndpoint = False,
    component: common.Component = None,
    target_model: call.TargetModel = None,
    region: common.Region = None,
    **flags: Any,
) -> None:
    """Send an endpoint's captured requests again, and compare the answers by meaning. Exits with 1 if any differ.

    With --precision int8 and a file of your texts, it tells whether int8 changes your answers.
    """
    import uvloop

    from sagemaker_hf_inference.tools.compare import report as reports
    from sagemaker_hf_inference.tools.compare.meaning import Meaning
    from sagemaker_hf_inference.tools.compare.records import Records
    from sagemaker_hf_inference.tools.compare.replay import Replay

    settings = common.start(**flags)
    new = _Side("endpoint" if endpoint else "server" if call.is_url(target) else "model", target, settings)
    if new.kind != "model" and (given := [name for name in common.MODEL_SETTINGS if flags[name]]):
        raise StartupError(f"--{given[0]} is for a model that is loaded here, and {target} has its own. Leave it out.")
    if report and report.suffix.lower() != ".html":
        raise StartupError(f"--report must be a file whose name ends in .html, not {report}.")
    records = Records(captured, settings, region)
    if not (first := next((one for one in records if not one.fault), None)):
        fault = next(iter(records), None)
        raise StartupError(f"{fault.name} cannot be read. {fault.fault}" if fault else f"{captured} has no requests.")
    old = _old_side(new, against, has_answers=first.answer is not None)
    if "endpoint" not in (new.kind, old and old.kind):
        call.refuse_endpoint_flags(component, target_model)

    async def opened(side: _Side, stack: AsyncExitStack) -> "Target":
        from sagemaker_hf_inference.tools.targets import Deployed, Local, Server

        if side.kind == "model":
            return await stack.enter_async_context(Local.loaded(side.name, side.settings))
        if side.kind == "server":
            return stack.enter_context(closing(Server(call.invocations_url(side.name), call.key_header(side.settings))))
        deployed = call.open_endpoint(side.name, component, target_model, region)
        return stack.enter_context(closing(Deployed(deployed, clients)))

    async def run() -> "Tally":
        async with AsyncExitStack() as stack:
            one, other = await opened(new, stack), await opened(old, stack) if old else None
            meaning = Meaning.of(
                [one.precision, other.precision if other else None], tolerance, min_cosine, ignore or ()
            )
            advance = stack.enter_context(progress_bar("Comparing", records.size))
            return await Replay(one, other, meaning, clients, accept).run(
                records, lambda: advance(records.newly_read())
            )

    with ExitStack() as stack:
        draft = stack.enter_context(atomic_file(report)) if report else None  # so that a bad place shows now
        tally = uvloop.run(run())
        print(*reports.lines(tally), sep="\n")
        if draft:
            draft.write_text(reports.page(tally), "utf-8")
    if not tally.has_passed:
        sys.exit(1)


def _old_side(new: _Side, against: str | None, *, has_answers: bool) -> _Side | None:
    """What gives the answers to match, unless they were captured."""
    settings = new.settings
    if against is None:
        if has_answers:
            return None
        if new.kind != "model":
            raise StartupError(
                "These requests come with no answers. Add --against, with a URL, an endpoint or a model."
            )
        return _Side("model", new.name, replace(settings, engine="torch", precision="fp32"))
    if not against:
        raise StartupError("--against is empty. Give it a value, or leave it out.")
    if call.is_url(against):
        is_for_it = new.kind != "server" or _host_of(new.name) == _host_of(against)
        return _Side("server", against, settings if is_for_it else replace(settings, api_key=None))
    if "/" in against or Path(against).expanduser().exists():
        without_flags = Settings.read(os.environ).with_absolute_paths()
        return _Side("model", against, replace(without_flags, task=settings.task, log_level=settings.log_level))
    return _Side("endpoint", against, settings)


def _host_of(url: str) -> str | None:
    return urlsplit(call.invocations_url(url)).hostname
