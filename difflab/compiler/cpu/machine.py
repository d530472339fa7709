"""LLVM, through llvmlite: from its text to this processor's machine code, and from that to an address to call."""

import functools
import itertools
from typing import Any

from difflab.compiler.ir.nodes import bits

ENTRY = "run"
ATTRIBUTES = 'nounwind "min-legal-vector-width"="512" "prefer-vector-width"="512"'

_libraries: list[Any] = []  # which own the code
_names = itertools.count()


@functools.cache
def _llvm() -> Any:
    import llvmlite.binding as llvm  # takes 50 ms

    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    return llvm


@functools.cache
def host() -> tuple[str, ...]:
    """All that machine code depends on, besides its source."""
    llvm = _llvm()
    features = llvm.get_host_cpu_features().flatten()
    return llvm.get_process_triple(), llvm.get_host_cpu_name(), features, str(llvm.llvm_version_info)


def has_avx512() -> bool:
    """Whose gathers are fast, too."""
    return "+avx512f" in host()[2]


def lanes(precision: str) -> int:
    return (512 if has_avx512() else 256) // bits(precision)


@functools.cache
def _target() -> Any:
    triple, cpu, features, _ = host()
    return _llvm().Target.from_triple(triple).create_target_machine(cpu, features, opt=2, reloc="pic", jit=True)


@functools.cache
def _linker() -> Any:
    return _llvm().create_lljit_compiler(suppress_errors=True)


def compile(text: str) -> bytes:
    llvm, target = _llvm(), _target()
    with llvm.create_context() as context, llvm.parse_assembly(text, context) as module:
        module.triple, module.data_layout = target.triple, str(target.target_data)
        module.verify()
        tuning = llvm.create_pipeline_tuning_options(speed_level=1)
        tuning.loop_vectorization = tuning.slp_vectorization = tuning.loop_unrolling = False
        builder = llvm.create_pass_builder(target, tuning)
        builder.getModulePassManager().run(module, builder)
        image: bytes = target.emit_object(module)
    return image


def load(image: bytes) -> int:
    builder = _llvm().JITLibraryBuilder().add_object_img(image).add_current_process().export_symbol(ENTRY)
    _libraries.append(library := builder.link(_linker(), f"difflab {next(_names)}"))
    return int(library[ENTRY])
