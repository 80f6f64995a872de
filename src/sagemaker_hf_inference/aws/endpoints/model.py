"""An endpoint's model: the earlier one, with what the options change."""

from dataclasses import replace

from sagemaker_hf_inference.aws import artifacts, containers, scripts, variables, versions
from sagemaker_hf_inference.aws.containers import Baseline, Model
from sagemaker_hf_inference.aws.endpoints import kept_script, unset
from sagemaker_hf_inference.aws.endpoints.existing import Existing
from sagemaker_hf_inference.aws.endpoints.options import Hosting, Options, default_variables, kinds_of
from sagemaker_hf_inference.aws.fields import Fields, merged
from sagemaker_hf_inference.aws.options import Container
from sagemaker_hf_inference.aws.versions import Version
from sagemaker_hf_inference.core.errors import AwsError


def plan(version: Version, before: Existing, kept: dict[str, Fields], options: Options, hosting: Hosting) -> Model:
    """`kept` is the earlier endpoint less what is unset, and `hosting` is that of the options, completed."""
    container = options.container
    gives_script = container.code or scripts.variables_in(container.environment)
    drops_code = unset.CODE in options.unset and not gives_script
    container = replace(container, multi_model=bool(hosting.multi_model), drops_code=drops_code)
    _check(version.owner, container, before)

    # The variables that came with a kind of endpoint stay and go with it.
    earlier, implied = before.container.get("Environment", {}), _implied_variables(before)
    defaults = default_variables(hosting.kinds)
    if not options.hosting.kinds:
        defaults = {name: value for name, value in defaults.items() if name in earlier}
    fields = merged(kept["Model"], {"PrimaryContainer": {"Environment": dict.fromkeys(implied)}})
    chosen = {*fields["PrimaryContainer"]["Environment"], *container.environment}

    upload = before.own_tags.get(versions.UPLOAD_TAG)
    key = options.controls.kms_key or kept["EndpointConfig"].get("KmsKeyId")
    has_new_key = bool(upload) and key != before.resources["EndpointConfig"].get("KmsKeyId")
    baseline = Baseline(fields, upload, has_new_key, defaults)
    kept_script.check(version, container, baseline.container, containers.environment_for(container, baseline))
    model = containers.plan(version, container, options.controls, options.override["Model"], baseline)
    model.own_tags |= variables.record(defaults.keys() - chosen)
    return model


def _implied_variables(before: Existing) -> list[str]:
    """The variables that we set for the endpoint's kind. A model of ours from an earlier release has no record."""
    earlier, defaults = before.container.get("Environment", {}), default_variables(kinds_of(before.resources))
    names = variables.recorded(before.own_tags)
    if names is None:
        names = list(defaults) if before.own_tags else []
    return [name for name in names if name in defaults and earlier.get(name) == defaults[name]]


def _check(endpoint: str, container: Container, before: Existing) -> None:
    if container.model:
        return
    if container.multi_model != artifacts.is_multi_model(before.container):
        raise AwsError(f"Give MODEL, as {endpoint} is to serve {'many models' if container.multi_model else 'one'}.")
    given = container.environment
    if "HF_MODEL_REVISION" in given and "HF_MODEL_ID" not in {*given, *before.container.get("Environment", {})}:
        raise AwsError(f"--revision is for a Hub model, and {endpoint} serves none. Give a Hub id as MODEL.")
