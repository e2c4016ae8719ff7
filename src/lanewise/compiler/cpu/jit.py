"""Turns LLVM IR into machine code, and loads that into the process."""

import functools
import itertools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import llvmlite.binding as llvm

from lanewise.compiler.cache import cached

_library_numbers = itertools.count()


@dataclass(frozen=True)
class Target:
    """A processor, as LLVM names it."""

    triple: str
    cpu: str
    features: str

    @functools.cached_property
    def _enabled(self) -> frozenset[str]:
        return frozenset(name[1:] for name in self.features.split(",") if name.startswith("+"))

    @property
    def has_mask_registers(self) -> bool:
        """Whether every load, store and gather can be masked at no cost: AVX-512."""
        return self._enabled >= {"avx512f", "avx512bw", "avx512dq", "avx512vl"}

    @property
    def vector_bytes(self) -> int:
        return 64 if self.has_mask_registers else 32 if "avx2" in self._enabled else 16

    @property
    def registers(self) -> int:
        return 16 if self.triple.startswith("x86") and not self.has_mask_registers else 32

    def masks_loads(self, size: int) -> bool:
        return self.has_mask_registers or ("avx2" in self._enabled and size >= 4)


@functools.cache
def host() -> Target:
    features = llvm.get_host_cpu_features().flatten()
    return Target(llvm.get_process_triple(), llvm.get_host_cpu_name(), features)


@functools.cache
def _machine(target: Target) -> Any:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    return llvm.Target.from_triple(target.triple).create_target_machine(
        target.cpu, target.features, opt=2, reloc="pic", codemodel="small"
    )


def _prepared(source: str, target: Target) -> Any:
    """The module, with its variables in registers and its dead code gone.

    The IR is already vectorised and simplified, so LLVM's standard pipelines would only cost time.
    """
    machine = _machine(target)
    module = llvm.parse_assembly(source, llvm.create_context())
    module.triple, module.data_layout = target.triple, str(machine.target_data)
    module.verify()  # the code generator aborts the process on bad IR
    passes = llvm.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.add_aggressive_dce_pass()
    passes.run(module, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options()))
    return module


def assembly(source: str, target: Target) -> str:
    return _machine(target).emit_assembly(_prepared(source, target))


def machine_code(key: str, write: Callable[[], str], target: Target) -> bytes:
    """An object file for the IR that ``write`` gives. It is not called if ``key`` is on disk."""
    return cached(
        [key, repr(target), repr(llvm.llvm_version_info)],
        lambda: _machine(target).emit_object(_prepared(write(), target)),
    )


@functools.cache
def _linker() -> Any:
    _machine(host())
    # JITLink keeps a library's code and constants together, as the small code model needs.
    return llvm.create_lljit_compiler(use_jit_link=True)


def load(code: bytes, exports: list[str], imports: Mapping[str, int]) -> Any:
    """A mapping from exported names to addresses. The code is unloaded when it is dropped."""
    builder = llvm.JITLibraryBuilder().add_object_img(code).add_current_process()
    for name in exports:
        builder.export_symbol(name)
    for name, address in imports.items():
        builder.import_symbol(name, address)
    linker = _linker()
    library = builder.link(linker, f"lanewise{next(_library_numbers)}")
    library.linker = linker  # which must outlive it
    return library
