"""SageMaker's routes for multi-model endpoints. TorchServe's management API has the same list of models."""

from functools import partial
from typing import Annotated, Any

import msgspec

from sagemaker_hf_inference.core.errors import InferenceError
from sagemaker_hf_inference.server.calls import Call
from sagemaker_hf_inference.server.models.deployer import in_thread
from sagemaker_hf_inference.server.models.served_model import ServedModel
from sagemaker_hf_inference.server.models.specs import ModelOptions
from sagemaker_hf_inference.server.models.store import requested_spec
from sagemaker_hf_inference.server.routes import Api, Route

_PAGE = 100


class LoadModel(ModelOptions):
    """`source` is another name for `url`."""

    model_name: str = ""
    url: str = ""

    def __post_init__(self) -> None:
        self.url = self.url or self.source
        if not all(text and text.isprintable() for text in (self.model_name, self.url)):
            raise InferenceError('Send {"model_name": "a name", "url": "the model\'s folder or archive"}.')
        if self.source not in ("", self.url):
            raise InferenceError('"source" is another name for "url". Leave one of them out.')


class Paging(msgspec.Struct):
    limit: Annotated[int, msgspec.Meta(ge=1)] = _PAGE
    next_page_token: str = ""
    camel_case_token: str = msgspec.field(default="", name="nextPageToken")


class ModelSummary(msgspec.Struct, rename="camel"):
    model_name: str
    model_url: str


class ModelPage(msgspec.Struct, rename="camel", omit_defaults=True):
    models: list[ModelSummary]
    next_page_token: str | None = None


@Route("POST", "/models", "Load a model", LoadModel, api=Api.MULTI_MODEL)
async def load(call: Call) -> dict[str, Any]:
    asked: LoadModel = await call.options()
    given = msgspec.structs.asdict(asked)
    spec = await in_thread(partial(requested_spec, asked.model_name, asked.url, given, call.settings))
    await call.registry.load(spec.name, spec.source, spec.settings)
    return {"status": "Workers scaled"}


@Route("GET", "/models", "List the models, a page at a time", Paging, ModelPage, api=Api.MULTI_MODEL | Api.MANAGEMENT)
async def list_models(call: Call) -> ModelPage:
    """The token is the page's last name, so that unloading a model between pages skips no other."""
    asked: Paging = await call.options(in_body=False)
    models, limit = call.registry.models, min(asked.limit, _PAGE)
    after = asked.next_page_token or asked.camel_case_token
    names = [name for name in sorted(models) if name.encode().hex() > after]
    token = names[limit - 1].encode().hex() if len(names) > limit else None
    return ModelPage([_summary(models[name]) for name in names[:limit]], token)


@Route("GET", "/models/{name:path}", "Describe a model", answer=ModelSummary, api=Api.MULTI_MODEL)
async def describe(call: Call) -> ModelSummary:
    return _summary(call.find_model())


@Route("DELETE", "/models/{name:path}", "Unload a model, and wait until its memory is free", api=Api.MULTI_MODEL)
async def unload(call: Call) -> dict[str, Any]:
    await call.registry.unload(name := call.path_params["name"])
    return {"status": f'Model "{name}" unregistered'}


def _summary(model: ServedModel) -> ModelSummary:
    return ModelSummary(model.name, model.current.version.source)
