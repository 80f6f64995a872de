"""The routes on which SageMaker, or an operator, adds, lists and removes a model's adapters."""

import ipaddress
import logging
import os
from functools import partial
from pathlib import Path

import msgspec

from sagemaker_hf_inference.core.errors import InferenceError, StartupError
from sagemaker_hf_inference.core.messages import AdapterCheck, AdapterFacts, AdapterSource
from sagemaker_hf_inference.models import lora_files, named_adapters
from sagemaker_hf_inference.server.calls import Body, Call
from sagemaker_hf_inference.server.models.adapters import copied
from sagemaker_hf_inference.server.models.deployer import in_thread
from sagemaker_hf_inference.server.models.served_model import ServedModel
from sagemaker_hf_inference.server.models.store import Store
from sagemaker_hf_inference.server.routes import Route

logger = logging.getLogger(__name__)

_ONE = "/adapters/{adapter:model_name}"
_route = partial(Route, per_model=True)


class AddAdapter(Body):
    name: str
    src: str  # a folder in the model store
    preload: bool = True
    pin: bool = False


class UpdateAdapter(Body):
    name: str | None = None
    src: str | None = None  # by default where it came from
    preload: bool = True
    pin: bool | None = None


class Adapter(msgspec.Struct):
    name: str
    src: str
    pin: bool

    @classmethod
    def of(cls, source: AdapterSource) -> "Adapter":
        return cls(source.name, source.origin, source.is_pinned)


class AdapterList(msgspec.Struct):
    adapters: list[Adapter]


class Changed(msgspec.Struct, omit_defaults=True):
    status: str
    adapter: AdapterFacts | None = None


@_route("GET", "/adapters", "List the adapters", answer=AdapterList)
async def list_adapters(call: Call) -> AdapterList:
    return AdapterList(list(map(Adapter.of, call.find_model().adapters.all())))


@_route("GET", _ONE, "Describe an adapter", answer=Adapter)
async def describe(call: Call) -> Adapter:
    return Adapter.of(_in_path(call, call.find_model()))


@_route("POST", "/adapters", "Add an adapter, or replace the one of that name", AddAdapter, Changed)
async def add(call: Call) -> Changed:
    _require_operator(call)
    return await _add(call, await call.options())


@_route("POST", f"{_ONE}/update", "Give an adapter new files", UpdateAdapter, Changed)
async def update(call: Call) -> Changed:
    _require_operator(call)
    old = _in_path(call, call.find_model())
    asked: UpdateAdapter = await call.options()
    if asked.name not in (None, old.name):
        raise InferenceError(f'The path names the adapter {old.name!r}. Leave out "name", or make it the same.')
    pin = old.is_pinned if asked.pin is None else asked.pin
    return await _add(call, AddAdapter(old.name, asked.src or old.origin, asked.preload, pin))


async def _add(call: Call, asked: AddAdapter) -> Changed:
    model, scratch = call.find_model(), call.registry.backend.supervisor.scratch
    async with model.adapters.changing:
        others = [one for one in model.adapters.all() if one.name != asked.name]
        named_adapters.require_room(len(others) + 1, model.settings)
        source = await in_thread(partial(_own_copy, asked, model, Store.of(call.settings), scratch))
        pinned = sum(one.size for one in [*others, source] if one.is_pinned)
        if asked.pin and pinned > model.settings.adapter_cache_bytes:
            raise InferenceError(
                f"The pinned adapters would have {pinned} bytes. Pin fewer, or raise SAGEMAKER_HF_ADAPTER_CACHE_BYTES."
            )
        await call.registry.expect_adapters(model)
        facts = await model.facts_of(AdapterCheck(source, asked.preload))
        model.adapters.set(asked.name, source, scratch)
    logger.info("Added the adapter %r to %r: %s", asked.name, model.name, facts)
    return Changed(f"Adapter {asked.name} registered", facts)


@_route("DELETE", _ONE, "Remove an adapter. Requests that have arrived still get it", answer=Changed)
async def remove(call: Call) -> Changed:
    _require_operator(call)
    name = _in_path(call, model := call.find_model()).name
    model.adapters.set(name, None, call.registry.backend.supervisor.scratch)
    call.registry.metrics.adapter_requests.remove_by_labels({"model": model.name, "adapter": name})
    logger.info("Removed the adapter %r from %r", name, model.name)
    return Changed(f"Adapter {name} unregistered")


def _in_path(call: Call, model: ServedModel) -> AdapterSource:
    if not (source := model.adapters.get(name := call.path_params["adapter"])):
        raise InferenceError(f"There is no adapter {name[:200]!r}. GET /adapters lists them.", 404)
    return source


def _require_operator(call: Call) -> None:
    """These routes are on the port that every caller reaches, where SageMaker needs them."""
    settings, peer = call.settings, call.peer
    if settings.api_key or settings.model_store or settings.expect_adapters or peer is None:
        return
    if not ((address := ipaddress.ip_address(peer)).is_loopback or address.is_link_local):
        raise InferenceError(
            "Only a caller on this machine may change adapters. For others, start the server with a key in "
            "SAGEMAKER_HF_API_KEY. To let every caller, as on SageMaker, set SAGEMAKER_HF_EXPECT_ADAPTERS=true.",
            403,
        )


def _own_copy(asked: AddAdapter, model: ServedModel, store: Store, scratch: Path) -> AdapterSource:
    if asked.name == model.name:
        raise InferenceError(f"{asked.name!r} is the base model's name. Give the adapter another.")
    if not os.path.isdir(folder := store.locate(asked.src, "src")):
        raise InferenceError(f'There is no folder at {str(folder)[:300]}. Give the adapter\'s folder as "src".')
    for file in (*folder.glob("*"), *folder.glob("*_*/config.json")):
        if file.name in lora_files.FILES or file.suffix in (".json", ".jinja"):
            store.require_inside(file, f'{file.name[:100]} in "src"')
    source = named_adapters.checked(asked.name, folder, asked.src, model.current.version.files, model.settings)
    try:
        return copied(source, scratch, pin=asked.pin)
    except OSError as error:
        raise StartupError(
            f"The adapter cannot be copied: {error}. Check its rights, and room in TMPDIR.", 507
        ) from None
