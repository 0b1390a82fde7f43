"""CPU SHIM: lets SGLang import without its CUDA extensions. Calling into one of them fails by name."""

import sys
from collections.abc import Callable
from functools import partial
from importlib import import_module
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import NoReturn


class _Absent(ModuleType):
    def __getattr__(self, name: str) -> Callable[..., NoReturn]:
        if name.startswith("__"):
            raise AttributeError(name)

        def refuse(*_: object, **__: object) -> NoReturn:
            raise NotImplementedError(f"{self.__name__}.{name} needs a GPU")

        return refuse


class _Importer(MetaPathFinder, Loader):
    def __init__(self) -> None:
        self._libraries: list[object] = []  # A library's definitions last as long as it does.

    def find_spec(self, fullname: str, *_: object, **__: object) -> ModuleSpec | None:
        if fullname == "torchvision._meta_registrations":
            self._declare_torchvision_operators()
        if fullname == "sglang.kernels.ops.sampling.murmur_hash":
            self._define_sampling_noise()
        if fullname == "sglang.srt.lora.backend.torch_backend":
            _ignore_pinning()
        if fullname == "sglang.srt.state_capturer.base":
            _record_in_plain_memory()
        # SGLang has its own fallback for scalar_type, which it takes when the import fails.
        if fullname.partition(".")[0] == "sgl_kernel" and fullname != "sgl_kernel.scalar_type":
            return ModuleSpec(fullname, self, is_package=True)
        return None

    def create_module(self, spec: ModuleSpec) -> ModuleType:
        return _Absent(spec.name)

    def exec_module(self, module: ModuleType) -> None:
        """There is nothing to run."""

    def _declare_torchvision_operators(self) -> None:
        """torchvision's compiled operators do not load beside a CPU build of torch, but it insists on two."""
        import torch

        library = torch.library.Library("torchvision", "FRAGMENT")
        self._libraries.append(library)
        for name in ("nms", "qnms"):
            if not hasattr(torch.ops.torchvision, name):
                library.define(f"{name}(Tensor boxes, Tensor scores, float threshold) -> Tensor")

    def _define_sampling_noise(self) -> None:
        """A request with a seed needs 32 random bits for each token, the same for that seed and position."""
        import torch

        def noise(seeds: torch.Tensor, positions: torch.Tensor, columns: torch.Tensor) -> torch.Tensor:
            keys = zip(seeds.tolist(), positions.tolist(), strict=True)
            generators = (torch.Generator().manual_seed(hash(key)) for key in keys)
            return torch.stack([torch.randint(2**32, columns.shape, generator=each) for each in generators])

        library = torch.library.Library("sgl_kernel", "FRAGMENT")
        self._libraries.append(library)
        library.define("murmur_hash32_cpu(Tensor seeds, Tensor positions, Tensor columns) -> Tensor")
        library.impl("murmur_hash32_cpu", noise, "CPU")


def _ignore_pinning() -> None:
    """SGLang's LoRA back end in plain torch asks for pinned memory, which needs a GPU."""
    import torch

    def unpinned(
        make: Callable[..., object], *arguments: object, pin_memory: bool = False, **options: object
    ) -> object:
        return make(*arguments, **options)

    torch.Tensor.pin_memory = torch.Tensor.detach  # type: ignore[assignment, method-assign]
    for name in ("zeros", "tensor"):
        setattr(torch, name, partial(unpinned, getattr(torch, name)))


def _record_in_plain_memory() -> None:
    """SGLang would register its record of routed experts with CUDA."""
    import torch

    allocators = import_module("sglang.srt.mem_cache.pool_host.common").ALLOC_MEMORY_FUNCS
    allocators["cpu"] = lambda shape, dtype, **_: torch.empty(shape, dtype=dtype)


def install() -> None:
    sys.meta_path.insert(0, _Importer())
