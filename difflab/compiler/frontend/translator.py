"""Walks kernel source. Taichi translates most kinds of node; those in `HANDLERS` mean what they mean in Python."""

import ast
import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from difflab.compiler.frontend import assignment_nodes, call_nodes, expression_nodes, function_nodes, statement_nodes
from difflab.compiler.frontend.calls import Call, Transformer
from difflab.compiler.frontend.internals import impl, kernels
from difflab.compiler.frontend.source import Source
from difflab.compiler.frontend.stand_in import Core, replaced
from difflab.compiler.frontend.tracer import Site, Tracer
from difflab.language import ti

HANDLERS: dict[type[ast.AST], Callable[[Call, Any], Any]] = {
    **assignment_nodes.HANDLERS,
    **call_nodes.HANDLERS,
    **expression_nodes.HANDLERS,
    **function_nodes.HANDLERS,
    **statement_nodes.HANDLERS,
}
_CURES: dict[type[ast.AST], str] = {
    ast.Lambda: "Use a ti.func.",
    ast.Raise: "Use assert.",
    ast.Match: "Use if and elif.",
}


@contextlib.contextmanager
def translating(tracer: Tracer, core: Core) -> Iterator[None]:
    """Meanwhile, calling a `ti.func` traces it."""
    sources: dict[object, Source] = {}
    call_in_python = kernels.Func.__call__

    def call_function(function: Any, *arguments: object, **keywords: object) -> Any:
        if not impl.inside_kernel():  # in another thread
            return call_in_python(function, *arguments, **keywords)
        if function.is_real_function:
            tracer.refuse(f"calls the ti.real_func {function.func.__name__}. Make it a ti.func.")
        if function not in sources:
            sources[function] = Source(function.func)
        source = sources[function]
        for default in function.func.__defaults__ or ():
            tracer.outside.watch_contents(default)
        call = Call(tracer, core, function, source, kernels._process_args(function, arguments, keywords))
        tree = source.take_tree()
        _translate(None, call, tree)
        source.return_tree(tree)
        return call.result

    walker = ti.lang.ast.ast_transformer_utils.Builder
    with replaced(walker, {"__call__": _translate}), replaced(kernels.Func, {"__call__": call_function}):
        yield


def _translate(walker: object, call: Call, node: Any) -> Any:
    """After an error, the tracer is left where it happened."""
    tracer, builder = call.tracer, call.tracer.builder
    handler = HANDLERS.get(type(node)) or getattr(Transformer, f"build_{type(node).__name__}", None)
    outer_position = builder.position
    if not call.source.is_library and call.exits:  # until its body, an error is the caller's
        builder.position = call.source.position(node)
    if handler is None:
        cure = _CURES.get(type(node), "Leave it out, or do it outside the kernel.")
        tracer.refuse(f"is a Python {type(node).__name__}, which a kernel cannot have. {cure}", SyntaxError)
    tracer.sites.append(Site(call, node))
    node.ptr = handler(call, node)
    tracer.sites.pop()
    builder.position = outer_position
    return node.ptr
