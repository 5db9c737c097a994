"""CUDA's rules, applied to CPU tensors, so that the GPU's code path runs in the quick tests.

An attribute on a tensor's storage marks it as device memory. Values and gradients are real. Emulated are the rules on
devices, dtypes and generators, graph capture and replay, and which operations synchronise. Not emulated are
concurrency, memory limits, and the rounding of cuDNN and cuBLAS. The CPU's autocast stands in for CUDA's.
"""

import random
from collections import Counter
from contextlib import contextmanager, nullcontext
from functools import cache, partial
from types import SimpleNamespace
from unittest.mock import patch

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

CUDA = torch.device("cuda", 0)
_HostGenerator = torch.Generator
_INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}
_SYNCHRONIZING = {"_local_scalar_dense", "nonzero", "masked_select", "equal", "_unique2", "bincount", "_linalg_eigh"}
_FLOATING_POINT_ONLY = {"mm", "bmm", "addmm", "addmm_", "baddbmm", "mv", "dot", "convolution", "avg_pool2d"}
_WITHOUT_BFLOAT16 = ("_fft_", "linalg_", "_linalg_", "polar")
_WITHOUT_LAUNCH = {"empty", "empty_like", "empty_strided", "new_empty", "_unsafe_view", "set_"}
_TAKES_HOST_SCALARS = {"fill_", "masked_fill_", "index_fill_"}
_KERNEL_KEYS = (
    "CUDA",
    "CompositeExplicitAutograd",
    "CompositeExplicitAutogradNonFunctional",
    "CompositeImplicitAutograd",
)

_state = SimpleNamespace()


def _require(condition, message):
    if not condition:
        raise RuntimeError(f"Emulated CUDA: {message}")


def is_on_device(value):
    with torch._C.DisableTorchFunction():
        return isinstance(value, torch.Tensor) and hasattr(value.untyped_storage(), "is_device_memory")


def _count_synchronization(cause):
    _require(_state.captured_calls is None, f"{cause} synchronises during a graph capture")
    _require(_state.sync_debug_mode != "error", f"{cause} synchronises")
    _state.counts["synchronizations"] += 1


def _count_transfer(is_asynchronous_upload):
    if is_asynchronous_upload:
        _require(_state.captured_calls is None, "a graph would replay an upload from freed host memory")
        _state.counts["launches"] += 1
    else:
        _count_synchronization("a transfer")


@cache
def _has_cuda_kernel(operator):
    return any(torch._C._dispatch_has_kernel_for_dispatch_key(operator.name(), key) for key in _KERNEL_KEYS)


def _run_kernel(operator, args, kwargs):
    """A random operator without a generator draws from the device's."""
    if torch.Tag.nondeterministic_seeded not in operator.tags or kwargs.get("generator"):
        return operator(*args, **kwargs)
    host_state = torch.get_rng_state()
    torch.set_rng_state(_state.generator.get_state())
    result = operator(*args, **kwargs)
    _state.generator.set_state(torch.get_rng_state())
    torch.set_rng_state(host_state)
    return result


def _check_devices(operator, name, args, host_tensors):
    if name == "copy_":
        return
    if name in _INDEXING:
        _require(is_on_device(args[0]), f"{name} of a host tensor got device indices or values")
        indices = [index for index in args[1] if index is not None]
        for index in indices:
            if index.dtype == torch.bool or not is_on_device(index):
                _count_synchronization(name)
        host_tensors = [tensor for tensor in host_tensors if tensor.ndim and all(tensor is not i for i in indices)]
    elif torch.Tag.pointwise in operator.tags or name in _TAKES_HOST_SCALARS:
        host_tensors = [tensor for tensor in host_tensors if tensor.ndim or (name.endswith("_") and tensor is args[0])]
    _require(not host_tensors, f"{operator} expected all tensors to be on the same device")


def _check_kernel(operator, name, args):
    _require(_has_cuda_kernel(operator) and "mkldnn" not in name, f"{operator} has no CUDA kernel")
    if name in _FLOATING_POINT_ONLY:
        _require(args[0].is_floating_point() or args[0].is_complex(), f"{operator} does not support integers")
    if name.startswith(_WITHOUT_BFLOAT16):
        _require(args[0].dtype != torch.bfloat16, f"{operator} does not support bfloat16")
    if name == "bmm":
        _require(args[0].shape[2] > 1, "torch 2.14 sends a bmm of inner size 1 to Triton, which needs a C compiler")
    if name == "_fused_adamw_":
        for tensors in zip(*args[:4], strict=True):
            layouts = {tuple(tensor.squeeze().stride()) for tensor in tensors}
            _require(len(layouts) == 1, f"{operator} needs equal strides for a weight, its gradient and its moments")


class _KernelMode(TorchDispatchMode):
    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        name = operator.overloadpacket.__name__
        kwargs = kwargs or {}
        is_factory = name.startswith("new_") or name.endswith("_like")
        tensors = [] if is_factory else [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        host_tensors = [tensor for tensor in tensors if not is_on_device(tensor)]
        runs_on_device = len(host_tensors) < len(tensors) if tensors else _state.allocates_on_device
        if not runs_on_device:
            return operator(*args, **kwargs)
        _check_devices(operator, name, args, host_tensors)
        _check_kernel(operator, name, args)
        if name == "copy_" and host_tensors:
            _count_transfer(is_on_device(args[0]) and any(args[2:]))
        elif name in _SYNCHRONIZING:
            _count_synchronization(name)
        elif not operator.is_view and name not in _WITHOUT_LAUNCH:
            _state.counts["launches"] += 1
        result = _run_kernel(operator, args, kwargs)
        for leaf in tree_leaves(result):
            if isinstance(leaf, torch.Tensor) and name != "copy_":
                leaf.untyped_storage().is_device_memory = True
        if _state.captured_calls is not None and not operator.is_view:
            _state.captured_calls.append((operator, args, kwargs, result))
        return result


def _move_tensor(tensor, to_device, non_blocking=False, **options):
    if is_on_device(tensor) == to_device:
        return tensor.to(**options)
    _count_transfer(to_device and non_blocking)
    with torch._C._DisableTorchDispatch():
        moved = tensor.to(**options | {"copy": True})
    if to_device:
        moved.untyped_storage().is_device_memory = True
    return moved


def _encode_one_hot(labels, num_classes):
    """Only the CPU's kernel reads the labels to check their range."""
    return labels.new_zeros(*labels.shape, num_classes).scatter_(-1, labels[..., None], 1)


class _DeviceMode(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        name = getattr(function, "__name__", "")
        kwargs = dict(kwargs or {})
        if name in ("_parse_to", "device"):
            return function(*args, **kwargs)
        on_device = any(map(is_on_device, tree_leaves((args, kwargs))))
        if on_device:
            _require(name not in ("numpy", "__array__"), "a cuda:0 tensor cannot be converted to numpy")
            properties = {"device": CUDA, "is_cuda": True, "is_cpu": False}
            if name == "__get__" and function.__self__.__name__ in properties:
                return properties[function.__self__.__name__]
            if name == "tolist":
                return _move_tensor(args[0], False).tolist()
            if name == "__deepcopy__":
                return args[0].detach().clone().requires_grad_(args[0].requires_grad)
            if name == "one_hot":
                function = _encode_one_hot
        if name in ("to", "cpu", "cuda"):
            options = {key: kwargs.pop(key) for key in ("copy", "memory_format") if key in kwargs}
            device, dtype, non_blocking, _ = torch._C._nn._parse_to(*(args[1:] if name == "to" else [name]), **kwargs)
            if any(map(is_on_device, args[1:])):
                device = CUDA
            to_device = on_device if device is None else device.type == "cuda"
            return _move_tensor(args[0], to_device, non_blocking, dtype=dtype, **options)
        if kwargs.get("device") is not None:
            on_device = torch.device(kwargs["device"]).type == "cuda"
            kwargs["device"] = "cpu"
            if name in ("tensor", "as_tensor"):
                return _move_tensor(function(*args, **kwargs), on_device)
        if kwargs.get("generator"):
            _require(isinstance(kwargs["generator"], _Generator) == on_device, f"{name} got another device's generator")
        previous = _state.allocates_on_device
        _state.allocates_on_device = on_device
        try:
            return function(*args, **kwargs)
        finally:
            _state.allocates_on_device = previous


class _Generator(_HostGenerator):
    def __new__(cls, device="cpu"):
        return super().__new__(cls) if torch.device(device).type == "cuda" else _HostGenerator()

    def __init__(self, device):
        pass


class _Graph:
    """Replays the captured kernels on the same memory, without the model's code. Capturing also runs them."""

    def capture_begin(self, **options):
        _state.counts["captures"] += 1
        self.calls = _state.captured_calls = []

    def capture_end(self):
        _state.captured_calls = None

    def reset(self):
        del self.calls

    def replay(self):
        _state.counts["replays"] += 1
        with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch(), torch.no_grad():
            for operator, args, kwargs, captured_result in self.calls:
                result = _run_kernel(operator, args, kwargs)
                for output, value in zip(tree_leaves(captured_result), tree_leaves(result), strict=True):
                    if isinstance(output, torch.Tensor) and output.data_ptr() != value.data_ptr():
                        output.data.copy_(value)


class _Stream:
    """It is busy at random, so fits resume in another order than they yield."""

    def __init__(self, device):
        self._random = random.Random(_state.counts["launches"])

    def query(self):
        return self._random.random() < 0.5

    def synchronize(self):
        _count_synchronization("Stream.synchronize")


def _create_cuda_stubs(bfloat16):
    constants = {
        "is_available": True,
        "device_count": 1,
        "current_device": 0,
        "set_device": None,
        "empty_cache": None,
        "get_arch_list": ["sm_75", "sm_80"],
        "get_device_name": "Emulated GPU",
        "get_device_capability": (8, 0) if bfloat16 else (7, 5),
        "memory_reserved": 0,
        "memory_allocated": 0,
        "mem_get_info": (24 * 2**30, 24 * 2**30),
    }
    default_generator = SimpleNamespace(
        graphsafe_get_state=lambda: _state.generator, graphsafe_set_state=partial(setattr, _state, "generator")
    )
    return {name: lambda *_, value=value: value for name, value in constants.items()} | {
        "Stream": _Stream,
        "stream": nullcontext,
        "CUDAGraph": _Graph,
        "synchronize": lambda *_: _count_synchronization("torch.cuda.synchronize"),
        "default_generators": (default_generator,),
        "set_sync_debug_mode": partial(setattr, _state, "sync_debug_mode"),
        "manual_seed_all": lambda seed: _state.generator.manual_seed(seed),
        "get_rng_state": lambda *_: _state.generator.get_state(),
        "set_rng_state": lambda saved, *_: _state.generator.set_state(saved),
    }


@contextmanager
def emulate_cuda(bfloat16=True):
    """Yield the running counts of launches, synchronizations, captures and replays."""
    vars(_state).update(
        counts=Counter(),
        generator=_Generator(CUDA),
        allocates_on_device=False,
        sync_debug_mode="default",
        captured_calls=None,
    )
    autocast = torch.autocast
    is_autocast_enabled = torch.is_autocast_enabled
    group_tensors = torch.optim.Optimizer._group_tensors_by_device_and_dtype

    def group_by_emulated_device(tensor_lists, *args, **kwargs):
        groups = group_tensors(tensor_lists, *args, **kwargs)
        return {(tensor_lists[0][0].device, dtype): group for (_, dtype), group in groups.items()}

    with (
        patch.multiple(torch.cuda, **_create_cuda_stubs(bfloat16)),
        patch.object(torch, "Generator", _Generator),
        patch.object(torch, "is_autocast_enabled", lambda *_: is_autocast_enabled("cpu")),
        patch.object(torch, "autocast", lambda device_type, *args, **kwargs: autocast("cpu", *args, **kwargs)),
        patch.object(
            torch.optim.Optimizer, "_group_tensors_by_device_and_dtype", staticmethod(group_by_emulated_device)
        ),
        _DeviceMode(),
        _KernelMode(),
    ):
        yield _state.counts
