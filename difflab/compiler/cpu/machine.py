"""LLVM, through llvmlite: from its text to this processor's machine code, and from that to an address to call."""

import functools
import itertools
import threading
from collections.abc import Callable
from typing import Any

from difflab.compiler import cache
from difflab.compiler.cpu import print_callback
from difflab.compiler.ir.nodes import bits
from difflab.interrupts import uninterrupted

ENTRY = "run"
ATTRIBUTES = 'nounwind "min-legal-vector-width"="512" "prefer-vector-width"="512"'

_LIBRARIES_PER_LINKER = 32

_library_numbers = itertools.count()
_lock = threading.RLock()  # LLVM's target and linker are made once, and shared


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


@functools.lru_cache(maxsize=1)
def _linker(generation: int) -> Any:
    """One keeps about 20 kB for each library that it has ever had. It goes with the last of its generation."""
    return _llvm().create_lljit_compiler(suppress_errors=True)


class Library:
    """Machine code in memory, which is freed with this object."""

    def __init__(self, image: bytes) -> None:
        number = next(_library_numbers)
        builder = _llvm().JITLibraryBuilder().add_object_img(image).add_current_process().export_symbol(ENTRY)
        builder.import_symbol(print_callback.SYMBOL, print_callback.address())
        self._tracker = builder.link(_linker(number // _LIBRARIES_PER_LINKER), f"difflab {number}")
        self.address = int(self._tracker[ENTRY])


def build(description: str, write: Callable[[], tuple[str, dict[str, Any]]]) -> tuple[Library, dict[str, Any]]:
    """`write` gives LLVM's text and facts about it, unless the cache has both. `description` must settle them."""

    def make() -> cache.Entry:
        text, facts = write()
        return _compile(text), facts

    with _lock:
        image, facts = cache.fetch(f"{description} for {host()}", make)
        return Library(image), facts


def _compile(text: str) -> bytes:
    llvm, target = _llvm(), _target()
    with uninterrupted(), llvm.create_context() as context, llvm.parse_assembly(text, context) as module:
        module.triple, module.data_layout = target.triple, str(target.target_data)
        module.verify()
        tuning = llvm.create_pipeline_tuning_options(speed_level=1)
        tuning.loop_vectorization = tuning.slp_vectorization = tuning.loop_unrolling = False
        builder = llvm.create_pass_builder(target, tuning)
        passes = builder.getModulePassManager()
        passes.run(module, builder)
        llvm.newpassmanagers.NewPassManager._dispose(passes)  # closing it frees nothing, by the order of its bases
        passes.detach()
        image: bytes = target.emit_object(module)
    return image
