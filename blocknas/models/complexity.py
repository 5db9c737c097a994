"""A network's layers in the order of execution, each with its parameters and multiply-accumulates (MACs).

The counts are per window, in evaluation mode on a CPU, which is the computation that is exported. As is usual,
they cover matrix products and convolutions, and so dense, recurrent and attention layers. They omit elementwise
operations, normalisation, pooling, sorting and FFTs, which can be most of the work of a fixed feature extractor.
"""

import copy
import math
import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import TorchDispatchMode

from blocknas.models.network import Branch, DataShape, InferenceBatch, Network
from blocknas.storage.records import LayerRecord

_FLOPS_PER_MAC = 2
_BATCH_SIZE = 2  # a custom network that calls `squeeze()` may fail on a batch of one window
_INFERENCE_IDENTITIES = (nn.Identity, nn.Dropout, nn.Dropout1d, nn.Dropout2d)
_STANDARD_DESCRIPTIONS: dict[type[nn.Module], str] = {
    nn.Linear: "Dense",
    nn.BatchNorm1d: "Batch norm",
    nn.BatchNorm2d: "Batch norm",
    nn.GroupNorm: "Group norm",
    nn.LayerNorm: "Layer norm",
    Network: "Fusion of the branches",
}
# The operators that `torch.utils.flop_counter` has no formula for, each with a function of its arguments.
_MAC_FORMULAS: dict[Any, Callable[..., int]] = {
    torch.ops.aten.dot: lambda vector, _: vector.numel(),
    torch.ops.aten.mv: lambda matrix, _: matrix.numel(),
    torch.ops.aten.mkldnn_rnn_layer: lambda x, input_weights, hidden_weights, *_: (
        math.prod(x.shape[:-1]) * (input_weights.numel() + hidden_weights.numel())
    ),
}


class _MacCounter(TorchDispatchMode):
    """Applies the formulas of `FlopCounterMode`. That class would import `torch._dynamo`, which takes 1.5 s."""

    def __init__(self) -> None:
        from torch.utils.flop_counter import flop_registry

        super().__init__()
        self._batch_mac_count = 0
        self._flop_formulas = flop_registry

    @property
    def mac_count(self) -> int:
        """The MACs per window so far."""
        return self._batch_mac_count // _BATCH_SIZE

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        output = function(*args, **kwargs)
        operator = function.overloadpacket
        if operator in _MAC_FORMULAS:
            self._batch_mac_count += _MAC_FORMULAS[operator](*args)
        elif operator in self._flop_formulas:
            self._batch_mac_count += self._flop_formulas[operator](*args, **kwargs, out_val=output) // _FLOPS_PER_MAC
        return output


@contextmanager
def _count_macs() -> Iterator[_MacCounter]:
    # With gradients enabled and this backend, attention runs as matrix products instead of as one fused operator.
    with torch.enable_grad(), sdpa_kernel(SDPBackend.MATH), _MacCounter() as counter:
        yield counter


def _format_class_name(module: nn.Module) -> str:
    """Split a name such as `ChannelScaler` into words. The names of torch's own modules are standard terms."""
    name = type(module).__name__.lstrip("_")
    if type(module).__module__.startswith("torch."):
        return name
    return re.sub(r"(?<=[a-z])[A-Z](?=[a-z])", lambda match: " " + match[0].lower(), name)


def describe_convolution(convolution: nn.Conv1d | nn.Conv2d) -> str:
    parts = ["Convolution " + "×".join(map(str, convolution.kernel_size))]
    for name, values in (("stride", convolution.stride), ("dilation", convolution.dilation)):
        if max(values) > 1:
            parts.append(f"{name} {'×'.join(map(str, values))}")
    if convolution.groups > 1:
        parts.append(f"{convolution.groups} groups")
    return ", ".join(parts)


def _describe_module(module: nn.Module) -> str:
    if hasattr(module, "describe_layer"):
        return str(cast(Any, module).describe_layer())
    if isinstance(module, nn.Conv1d | nn.Conv2d):
        return describe_convolution(module)
    for module_type, description in _STANDARD_DESCRIPTIONS.items():
        if isinstance(module, module_type):
            return description
    return _format_class_name(module)


def _get_output_shape(output: Any) -> list[int]:
    """Return the shape for one window. The first axis is kept if the layer has folded channels into the batch."""
    while isinstance(output, tuple | list) and output:
        output = output[0]
    if not isinstance(output, Tensor):
        return []
    shape = list(output.shape)
    if not shape or shape[0] % _BATCH_SIZE:
        return shape
    if shape[0] == _BATCH_SIZE:
        return shape[1:]
    return [shape[0] // _BATCH_SIZE, *shape[1:]]


@dataclass(frozen=True)
class _ModuleCall:
    first_layer_index: int
    initial_mac_count: int


class _LayerRecorder:
    """Forward hooks that add one layer per call of a leaf module, or of a module that has `describe_layer`.

    A module that calls others gets a further layer for the parameters and MACs that are its own, so the layers add up
    to the network's totals.
    """

    def __init__(self, counter: _MacCounter) -> None:
        self.layers: list[LayerRecord] = []
        self._counter = counter
        self._calls: list[_ModuleCall] = []
        self._counted_parameters: set[nn.Parameter] = set()  # a shared parameter belongs to its first layer

    def enter_module(self, *_: Any) -> None:
        self._calls.append(_ModuleCall(len(self.layers), self._counter.mac_count))

    def exit_module(self, name: str, module: nn.Module, _inputs: Any, output: Any) -> None:
        call = self._calls.pop()
        inner_layers = self.layers[call.first_layer_index :]
        new_parameters = {parameter for parameter in module.parameters() if parameter.requires_grad}
        new_parameters -= self._counted_parameters
        self._counted_parameters |= new_parameters
        inner_parameter_count = sum(layer.parameters for layer in inner_layers)
        if isinstance(module, Branch | Network):  # their counts include the buffers that a solver fits
            parameter_count = module.count_parameters()
        else:
            parameter_count = inner_parameter_count + sum(parameter.numel() for parameter in new_parameters)
        mac_count = self._counter.mac_count - call.initial_mac_count

        if hasattr(module, "describe_layer"):
            del self.layers[call.first_layer_index :]
        elif inner_layers:
            parameter_count -= inner_parameter_count
            mac_count -= sum(layer.macs for layer in inner_layers)
            if not parameter_count and not mac_count:
                return
        elif isinstance(module, _INFERENCE_IDENTITIES):
            return
        layer = LayerRecord(
            name=name,
            description=_describe_module(module),
            output_shape=_get_output_shape(output),
            parameters=parameter_count,
            macs=mac_count,
        )
        self.layers.append(layer)


@lru_cache(maxsize=64)
def _describe_feature_extractor(extractor: nn.Module, shape: DataShape) -> LayerRecord:
    """All networks of a family share their extractor, which may be on a GPU, so a copy is counted, and only once."""
    cpu_extractor = copy.deepcopy(extractor).cpu().eval()
    with _count_macs() as counter:
        features = cpu_extractor(torch.zeros(_BATCH_SIZE, shape.channels, shape.samples))
    return LayerRecord(
        name="feature_extractor",
        description=f"Fixed features: {_describe_module(extractor)}",
        output_shape=_get_output_shape(features),
        parameters=0,
        macs=counter.mac_count,
    )


def describe_layers(network: Network, shape: DataShape) -> list[LayerRecord]:
    """Return the layers of `network`, whose branches must be on the CPU. They are left in evaluation mode."""
    inputs = InferenceBatch(torch.zeros(_BATCH_SIZE, shape.channels, shape.samples), None)
    fixed_layers = []
    if network.feature_extractor is not None:
        fixed_layers.append(_describe_feature_extractor(cast(nn.Module, network.feature_extractor), shape))
        inputs.features = torch.zeros(_BATCH_SIZE, *fixed_layers[0].output_shape)
    network.branches.eval()
    with ExitStack() as hooks, _count_macs() as counter:
        recorder = _LayerRecorder(counter)
        for name, module in network.branches.named_modules(prefix="branches"):
            # A script module takes no hooks, and a parametrization computes a weight. Both count towards their parent.
            if not isinstance(module, torch.jit.ScriptModule) and "parametrizations" not in name.split("."):
                hooks.enter_context(module.register_forward_pre_hook(recorder.enter_module))
                hooks.enter_context(module.register_forward_hook(partial(recorder.exit_module, name)))
        recorder.enter_module()
        recorder.exit_module("mixing", network, inputs, network.compute_logits(inputs))
    return fixed_layers + recorder.layers
