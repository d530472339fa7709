"""Has a process compile for AVX2, whose vectors are half as wide as AVX-512's, and whose gathers are not used."""

from difflab.compiler.cpu import machine


def has_avx2():
    return {"+avx2", "+fma"} <= set(machine.host()[2].split(","))


def force_avx2():
    """Before anything is compiled."""
    triple, _, _, version = machine.host()
    machine.host = lambda: (triple, "x86-64", "+avx2,+fma", version)


def record_assembly():
    """Returns a list, which gets the text of all machine code that is compiled from now on."""
    target, texts = machine._target(), []
    emit_object = target.emit_object

    def emit_both(module):
        texts.append(target.emit_assembly(module.clone()))
        return emit_object(module)

    target.emit_object = emit_both
    return texts
