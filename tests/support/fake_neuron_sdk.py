"""AWS's Neuron SDK and its chip, on the CPU, for the real optimum-neuron to run on.

Compiling is a TorchScript trace that takes one shape only. A decoder keeps its tokens between calls, where a real one
has its cache, so that two generations which interleave spoil each other here too. All other names are empty.
"""

import importlib.abc
import importlib.machinery
import importlib.metadata
import os
import sys
import types

import torch
import transformers

PACKAGES = ("torch_neuronx", "neuronxcc", "neuronx_distributed", "libneuronxla", "torch_xla")
VERSION = "2.21.0"
CORES = 4
compiled = []  # the compiler's flags, for each time that it ran


class OneShape(torch.nn.Module):
    def __init__(self, model, shapes):
        super().__init__()
        self.model, self.shapes = model, shapes

    def forward(self, *tensors):
        return self.model(*(tensor.view(shape) for tensor, shape in zip(tensors, self.shapes, strict=True)))


def note_compiled(flags):
    compiled.append(flags)
    open("log-neuron-cc.txt", "w").close()  # as the real compiler does


def trace(model, inputs, *, compiler_args, **_):
    note_compiled(compiler_args)
    # A compiler sees no values, so transformers must not see that the example's mask hides nothing.
    inputs = tuple(one.tril(2) if one.ndim == 2 and bool((one == 1).all()) else one for one in inputs)
    return torch.jit.trace(OneShape(model, [one.shape for one in inputs]), inputs, strict=False, check_trace=False)


class Weights(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.are_loaded = False

    @torch.jit.export
    def initialize(self, weights: list[dict[str, torch.Tensor]], rank: torch.Tensor):
        self.are_loaded = len(weights) > 0


class Decoder(torch.nn.Module):
    def __init__(self, original, neuron_config):
        super().__init__()
        self.register_buffer("tokens", torch.zeros(neuron_config.batch_size, neuron_config.sequence_length).long())
        self.logits_of = torch.jit.trace(Logits(original), self.tokens[:1], check_trace=False)
        self.nxd_model, self.samples = Weights(), neuron_config.on_device_sampling

    def forward(self, input_ids, position_ids, seq_ids, sampling_params):
        assert self.nxd_model.are_loaded
        rows = []
        for row in range(len(seq_ids)):
            last, tokens = int(position_ids[row].max()), self.tokens[int(seq_ids[row])]
            if input_ids.shape[1] > 1:
                tokens[: last + 1] = input_ids[row, : last + 1]
            else:
                tokens[last] = input_ids[row, 0]
            rows.append(self.logits_of(tokens[None])[0, last])
        logits = torch.stack(rows)
        if not self.samples:
            return logits[:, None]
        top_k = int(sampling_params[0, 0])
        scores, ids = (logits / sampling_params[:, 2:]).topk(top_k if top_k > 0 else 256)
        return ids.gather(1, torch.multinomial(scores.softmax(-1), 1))[:, 0].int()


class Logits(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, tokens):
        length = tokens.shape[1]
        mask = torch.full((1, 1, length, length), -1e9).triu(1)
        return self.model(tokens, attention_mask=mask, use_cache=False).logits


class ModelBuilder:
    def __init__(self, *, tp_degree, checkpoint_loader, **_):
        self.cores, self.load_checkpoint = tp_degree, checkpoint_loader

    def add(self, *, key, model_instance, compiler_args, **_):
        self.instance, self.flags = model_instance, compiler_args

    def trace(self, initialize_model_weights):
        note_compiled(f"{self.flags} for {self.cores} cores")
        original = transformers.AutoModelForCausalLM.from_pretrained(self.instance.config._name_or_path)
        return torch.jit.script(Decoder(original.requires_grad_(False), self.instance.neuron_config))

    def shard_checkpoint(self, serialize_path=None):
        from safetensors.torch import save_file

        shards = [{name: one.clone() for name, one in self.load_checkpoint().items()}] * self.cores
        for rank, shard in enumerate(shards if serialize_path else ()):
            os.makedirs(serialize_path, exist_ok=True)
            save_file(shard, f"{serialize_path}/tp{rank}_sharded_checkpoint.safetensors")
        return shards


class Empty(type):
    """A class that can be subclassed, called, or used as a decorator, and has any attribute."""

    def __getattr__(cls, name):
        if name.startswith("__"):
            raise AttributeError(name)
        return empty(name)


def empty(name):
    return Empty(name, (), {"__init__": lambda *_, **__: None, "__call__": lambda _, given: given})


WORKING = {
    "torch_neuronx": {"trace": trace},
    "neuronx_distributed.trace.model_builder": {"ModelBuilder": ModelBuilder},
    "neuronx_distributed.trace.hlo_utils": {"NXD_LAYOUT_TRANSFORMATION_OPTIONS": "NXD_LAYOUT_TRANSFORMATION_OPTIONS"},
}
# optimum-neuron's readings of /proc, /sys and /dev.
CHIP = {
    "get_neuron_major": lambda: 243,
    "get_instance_name": lambda: "inf2.xlarge",
    "get_neuron_devices_count": lambda: CORES // 2,
    "get_neuron_device_memory": str,
}


class Module(types.ModuleType):
    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        return empty(name)


class Distribution(importlib.metadata.Distribution):
    def read_text(self, filename):
        return f"Name: neuron-sdk\nVersion: {VERSION}\n" if filename == "METADATA" else None

    def locate_file(self, path):
        return path


class Finder(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def find_spec(self, name, path, target=None):
        if name.partition(".")[0] in PACKAGES:
            return importlib.machinery.ModuleSpec(name, self, is_package=True)
        return None

    def create_module(self, spec):
        return Module(spec.name)

    def exec_module(self, module):
        vars(module).update(WORKING.get(module.__name__, {}), __version__=VERSION)

    def find_distributions(self, context):
        return [Distribution()] if context.name == "torch_neuronx" else []


def install():
    """For good, so only in a process of its own."""
    transformers.pipeline  # noqa: B018  (loaded first, so that it takes no notice of the empty torch_xla)
    sys.meta_path.append(Finder())
    importlib.import_module("optimum.neuron.utils.neuron_device_memory")
    for name, module in list(sys.modules.items()):
        if name.startswith("optimum.neuron.utils."):
            vars(module).update({name: CHIP[name] for name in CHIP.keys() & vars(module).keys()})
