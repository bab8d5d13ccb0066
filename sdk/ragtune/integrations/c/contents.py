"""What an export takes from a bundle: the libraries of one architecture, and a signature, even for a model."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from ragtune.errors import BundleError, InputError
from ragtune.integrations.c.weights import WeightsFile
from ragtune.runtime.archive import MODEL, OPERATOR, Kind, Source, kind_of
from ragtune.runtime.bundle import Bundle, read_bundle
from ragtune.runtime.chunking import Chunking
from ragtune.runtime.executors.cpu import EXECUTOR
from ragtune.runtime.manifest import Argument, Library, Signature
from ragtune.runtime.model_bundle import open_model
from ragtune.runtime.steps import ModelTensor, Steps
from ragtune.runtime.target import INSTRUCTION_SETS, host_arch


@dataclass(frozen=True)
class ModelContents:
    steps: Steps
    kernel_numbers: Sequence[int]
    """What `steps.calls` know each of the exported kernels as."""
    chunkings: Mapping[str, Chunking]
    weights: WeightsFile
    main_output: str
    """The one that its methods for text read, or else the first."""


@dataclass(frozen=True)
class Contents:
    title: str
    signature: Signature
    arch: str
    kernels: Sequence[Bundle]
    model: ModelContents | None = None

    @property
    def optional(self) -> set[str]:
        return {each.name for each in self.model.steps.inputs if each.optional} if self.model else set()

    @property
    def max_length(self) -> int | None:
        return self.model.steps.max_length if self.model else None

    def name_of(self, dim: str) -> str:
        """The input that gives offsets or a size. A size may have an array's name, and in C both are inputs."""
        return f"{dim}.size" if any(each.name == dim for each in self.signature.inputs) else dim


def read_contents(source: Source, device_class: str | None) -> Contents:
    return _READERS[kind_of(source)](source, device_class)


def _read_operator(source: Source, device_class: str | None) -> Contents:
    bundle = read_bundle(source)
    arch, kernels = _for_one_architecture([bundle], device_class)
    return Contents(f"the operator {bundle.manifest.operator.kind}", bundle.manifest.signature, arch, kernels)


def _read_model(source: Source, device_class: str | None) -> Contents:
    with open_model(source) as reader:
        steps, text = reader.steps, reader.manifest.text
        if steps.offloaded:
            raise BundleError("only a CPU's bundle can be exported to C, and part of this model runs on an FPGA")
        numbers = sorted({call.kernel for call in steps.calls})
        arch, kernels = _for_one_architecture([reader.kernel(number) for number in numbers], device_class)
        for call in steps.calls:
            steps.check_fit(call, reader.manifest.kernels[call.kernel].signature)
        main = text.main_output if text else next(iter(steps.outputs))
        model = ModelContents(steps, numbers, reader.manifest.chunkings, WeightsFile(reader), main)
        signature = Signature(
            inputs=tuple(_argument(each.name, steps.values[each.name], each.below) for each in steps.inputs),
            offsets=("offsets",),
            outputs=tuple(_argument(name, steps.values[value]) for name, value in steps.outputs.items()),
        )
    return Contents("a model", signature, arch, kernels, model)


_READERS: dict[Kind, Callable[[Source, str | None], Contents]] = {OPERATOR: _read_operator, MODEL: _read_model}


def _argument(name: str, value: ModelTensor, below: int | None = None) -> Argument:
    if value.rows == "T":
        return Argument(name=name, dtype=value.dtype, layout="packed", dims=("offsets", *value.sizes), index_into=below)
    return Argument(name=name, dtype=value.dtype, layout="per_segment", dims=value.sizes, index_into=below)


def _for_one_architecture(kernels: Sequence[Bundle], device_class: str | None) -> tuple[str, list[Bundle]]:
    """The architecture, and the kernels with only the libraries that are exported."""
    libraries = [library for kernel in kernels for library in kernel.manifest.libraries]
    arch = _architecture(libraries, device_class) if libraries else host_arch()
    narrowed = []
    for kernel in kernels:
        kept = tuple(
            library
            for library in kernel.manifest.libraries
            if _is_for_a_cpu(library) and library.target.arch == arch
            if device_class in (None, library.target.device_class) or library.target.is_baseline
        )
        if not kept:
            raise BundleError(f"a kernel of this model has no library for {device_class or arch}: tune it there")
        for library in kept:
            library.check_calling_convention()
        binaries = {library.digest: kernel.binaries[library.digest] for library in kept}
        narrowed.append(Bundle(kernel.manifest.model_copy(update={"libraries": kept}), binaries))
    return arch, narrowed


def _is_for_a_cpu(library: Library) -> bool:
    return library.target.backend == EXECUTOR.name and library.target.arch in INSTRUCTION_SETS


def _architecture(libraries: Sequence[Library], device_class: str | None) -> str:
    classes = {library.target.device_class: library.target.arch for library in libraries if _is_for_a_cpu(library)}
    if not classes:
        held = ", ".join(sorted({library.target.backend for library in libraries}))
        raise BundleError(f"only a CPU's bundle can be exported to C, and this one is for {held}")
    if device_class is not None:
        if device_class not in classes:
            raise InputError(f"this bundle's CPU classes are {', '.join(sorted(classes))}, and not {device_class!r}")
        return classes[device_class]
    if host_arch() in classes.values():
        return host_arch()
    if len(architectures := set(classes.values())) > 1:
        raise InputError(f"this bundle is for several architectures: name one class of {', '.join(sorted(classes))}")
    return architectures.pop()
