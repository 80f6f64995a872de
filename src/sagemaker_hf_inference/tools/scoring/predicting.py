"""Fill a journal with the outcomes of a table's rows, or of whole files."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import islice

from sagemaker_hf_inference.codecs.tables import TableFile
from sagemaker_hf_inference.core.messages import Request
from sagemaker_hf_inference.tools.scoring import whole_files
from sagemaker_hf_inference.tools.scoring.journal import Journal, Outcome
from sagemaker_hf_inference.tools.scoring.options import Options
from sagemaker_hf_inference.tools.scoring.requests import RowRequests, adapter_key
from sagemaker_hf_inference.tools.scoring.storage import Storage
from sagemaker_hf_inference.tools.scoring.tally import Tally, advice_on
from sagemaker_hf_inference.tools.scoring.workers import Workers

Advance = Callable[[int], None]  # is told of rows that are done


def predict_rows(
    table: TableFile, done: int, journal: Journal, workers: Workers, options: Options, advance: Advance, name: str = ""
) -> Tally:
    """The journal has the first `done` already. The table must have been read once, so that its titles are known."""
    key = adapter_key(options.adapter_column, table.titles, table.path, "--adapter-column")
    with_columns = options.reading.with_columns
    requests = RowRequests(table.titles, workers.files, workers.description, key, with_columns=with_columns)
    _fill(journal, map(requests, islice(table.rows(), done, None)), workers, options, advance)
    advice = _advice(workers, options, has_columns=bool(requests.columns))
    return Tally.of(journal, lambda row: f"{name}{name and ', '}row {row + 1}", advice)


def predict_files(
    inputs: Storage,
    names: Sequence[str],
    done: int,
    journal: Journal,
    workers: Workers,
    options: Options,
    advance: Advance,
) -> Tally:
    requests = (
        whole_files.request_for(inputs.reading(name), options.settings, options.reading) for name in names[done:]
    )
    _fill(journal, requests, workers, options, advance)
    return Tally.of(journal, names.__getitem__, _advice(workers, options, has_columns=False))


def _fill(
    journal: Journal, requests: Iterable[Request | Outcome], workers: Workers, options: Options, advance: Advance
) -> None:
    for outcome in workers.outcomes(requests):
        journal.add(options.returns.fitted(outcome) if options.returns else outcome)
        advance(1)


def _advice(workers: Workers, options: Options, *, has_columns: bool) -> Callable[[str], str]:
    reads_parameters = workers.description.uses_defaults("predict")
    return partial(advice_on, settings=options.settings, reads_parameters=reads_parameters, has_columns=has_columns)
