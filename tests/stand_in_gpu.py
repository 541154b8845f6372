"""A CUDA device played by the CPU, so that the code for GPUs runs where there is none.

It computes real values, raises when devices mix, and notes each time that the host would wait for
it. It cannot show anything about kernels, the order of streams, or autocast.
"""

import contextlib
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map

from batchmill.tasks.models import torch_device

CUDA = torch.device("cuda", 0)
_WAITS = {"item", "tolist", "__bool__", "__int__", "__float__", "__index__", "nonzero", "cpu"}
_MAY_MIX = {"__getitem__", "__setitem__", "copy_"}


class OnGpu(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl


def _is_cuda(value):
    return isinstance(value, str | torch.device) and str(value).startswith("cuda")


def _on_gpu(value):
    return value.as_subclass(OnGpu) if type(value) is torch.Tensor else value


class StandInGpu(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.waits, self.attention = [], []
        self._copies = []

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs, name = dict(kwargs or {}), getattr(func, "__name__", "")
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        is_on_gpu = any(isinstance(tensor, OnGpu) for tensor in tensors)
        if name == "__get__" and is_on_gpu and func.__self__.__name__ in ("device", "is_cuda"):
            return CUDA if func.__self__.__name__ == "device" else True
        if name == "pin_memory":
            return args[0]
        if name == "_has_compatible_shallow_copy_type":
            return isinstance(args[0], OnGpu) == isinstance(args[1], OnGpu)
        if name == "to":
            return self._move(*args, **kwargs)
        if is_on_gpu:
            self._check(name, tensors)
        if name == "copy_" and is_on_gpu and not isinstance(args[0], OnGpu):
            return self._copy_to_host(*args, **kwargs)
        if name == "scaled_dot_product_attention" and is_on_gpu:
            self.attention.append("cudnn" if torch.backends.cuda.cudnn_sdp_enabled() else "other")
        kwargs.pop("pin_memory", None)
        if kwargs.get("device") is not None and name != "device":
            is_on_gpu = _is_cuda(kwargs["device"])
            kwargs["device"] = "cpu" if is_on_gpu else kwargs["device"]
        result = func(*args, **kwargs)
        return tree_map(_on_gpu, result) if is_on_gpu and name != "cpu" else result

    def _check(self, name, tensors):
        if name in ("numpy", "__array__"):
            raise TypeError("can't convert cuda:0 device type tensor to numpy")
        if name not in _MAY_MIX and any(t.ndim and not isinstance(t, OnGpu) for t in tensors):
            raise RuntimeError(f"Expected all tensors to be on the same device, in {name}")
        if name in _WAITS:
            self.waits.append(name)

    def _move(self, tensor, *args, **kwargs):
        given = [*args, *kwargs.values()]
        other = next((each for each in given if isinstance(each, torch.Tensor)), None)
        device = next((each for each in given if isinstance(each, str | torch.device)), None)
        dtype = next((each for each in given if isinstance(each, torch.dtype)), None)
        moved = tensor.to(other.dtype if other is not None else dtype or tensor.dtype, copy=True)
        stays = device is None and isinstance(tensor if other is None else other, OnGpu)
        if stays or _is_cuda(device):
            return _on_gpu(moved)
        self.waits += ["to"] * isinstance(tensor, OnGpu)
        return tensor.to(*args, **kwargs).as_subclass(torch.Tensor)

    def _copy_to_host(self, host, tensor, non_blocking=False):
        """Until somebody waits for it, a copy that does not block has not arrived."""
        if not non_blocking:
            self.waits.append("copy_")
            return host.copy_(tensor)
        self._copies.append((host.numpy(), tensor.clone().numpy()))
        return host.fill_(torch.nan)

    def _event(self, **_):
        copies = []

        def record(stream):
            copies[:], self._copies = self._copies, []

        def synchronize():
            for host, values in copies:
                host[...] = values

        return mock.Mock(record=record, synchronize=synchronize)

    @contextlib.contextmanager
    def plugged_in(self):
        """For tasks that run on this thread."""
        cuda = {"Stream": mock.Mock, "current_stream": mock.Mock, "Event": self._event}
        cuda |= {"stream": contextlib.nullcontext, "mem_get_info": lambda: (1 << 20, 1 << 30)}
        cuda |= {"memory_reserved": lambda: 5 << 20, "memory_allocated": lambda: 1 << 20}
        with (
            mock.patch.multiple(torch.cuda, **cuda),
            mock.patch.object(OnGpu, "record_stream", mock.Mock()),
            mock.patch.object(torch_device, "torch_device", lambda wanted: wanted),
            mock.patch.dict("os.environ", CUDA_VISIBLE_DEVICES="0"),
            self,
        ):
            yield self
