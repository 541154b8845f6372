"""Refusing a checkpoint that lacks weights, which transformers would fill at random.

Some parts are never used, such as BERT's pooler under mean pooling. So a missing weight becomes a
tensor of a class of its own, which torch hands on to all that is computed from it, and whose values
cannot be read. NaN alone would not do, since attention and argmax turn it into plausible numbers.
"""

import contextlib
import math
from collections.abc import Iterator
from typing import Any

from ...common.errors import JobError
from ...common.wording import counted

_READS = {
    *("item", "tolist", "numpy", "__array__", "__dlpack__", "__reduce_ex__"),
    *("__bool__", "__int__", "__float__", "__index__", "__repr__", "__format__"),
}
_STATISTICS = ("running_mean", "running_var")


class MissingWeights:
    def __init__(self) -> None:
        import torch

        class Tainted(torch.Tensor):
            @classmethod
            def __torch_function__(
                cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
            ) -> Any:
                if getattr(func, "__name__", "") in _READS:
                    self.refuse()
                return super().__torch_function__(func, types, args, kwargs)

        self._plain, self._tainted = torch.Tensor, Tainted
        self._places: dict[str, tuple[Any, str]] = {}

    def refuse(self) -> None:
        """For a model of which every part is used."""
        if names := list(filter(self._is_missing, self._places)):
            raise JobError(
                f"The checkpoint lacks {counted(len(names), 'weight')} that the model needs, such "
                f"as {min(names, key=lambda name: 'pooler' in name)}, so its results would be "
                "random. Name a checkpoint of this very architecture, or save it again whole."
            )

    def refuse_if_in(self, result: Any) -> None:
        if isinstance(result, self._tainted):
            self.refuse()

    def taint(self, model: Any, names: set[str]) -> None:
        from transformers import PreTrainedModel

        # What is not learned, such as a table of sinusoids, is made anew as it should be.
        learned = [name for name, weight in model.named_parameters() if weight.requires_grad]
        learned += [name for name, _ in model.named_buffers() if name.endswith(_STATISTICS)]
        missing = [name for name in learned if name in names]
        for name in missing:
            owner, _, attribute = name.rpartition(".")
            self._places[name] = model.get_submodule(owner), attribute
            getattr(*self._places[name]).data.fill_(math.nan)
            self._recast(name, self._tainted)
        for module in model.modules() if missing else ():
            if isinstance(module, PreTrainedModel):
                module.register_forward_hook(lambda _, __, output: self._check_output(output))

    def release_filled(self) -> None:
        """A task may put in weights of its own, such as a classifier's head."""
        for name in list(self._places):
            if not self._is_missing(name):
                self._recast(name, self._plain)
                del self._places[name]

    def _is_missing(self, name: str) -> bool:
        return bool(getattr(*self._places[name]).as_subclass(self._plain).isnan().any())

    def _recast(self, name: str, kind: type) -> None:
        from torch.nn import Parameter

        weight = getattr(*self._places[name])
        recast = weight.detach().as_subclass(kind)
        setattr(*self._places[name], Parameter(recast) if isinstance(weight, Parameter) else recast)

    def _check_output(self, output: Any) -> None:
        self.refuse_if_in(output if hasattr(output, "shape") else output[0])


@contextlib.contextmanager
def watching_weights() -> Iterator[MissingWeights]:
    """For every transformers model that is loaded meanwhile, by whichever library."""
    from transformers import PreTrainedModel

    base: Any = PreTrainedModel
    missing, original = MissingWeights(), vars(base)["from_pretrained"]

    def load(kind: type, *arguments: Any, output_loading_info: bool = False, **options: Any) -> Any:
        model, info = original.__func__(kind, *arguments, output_loading_info=True, **options)
        missing.taint(model, {*info["missing_keys"], *(key[0] for key in info["mismatched_keys"])})
        return (model, info) if output_loading_info else model

    base.from_pretrained = classmethod(load)
    try:
        yield missing
    finally:
        base.from_pretrained = original
    missing.release_filled()
