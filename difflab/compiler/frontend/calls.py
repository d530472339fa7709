"""One call of a function in kernel source, with its variables by name."""

import ast
import dataclasses
from collections.abc import Sequence
from typing import Any

from difflab.compiler.frontend.internals import kernels
from difflab.compiler.frontend.source import Source
from difflab.compiler.frontend.tracer import Tracer
from difflab.compiler.frontend.variables import Variable
from difflab.language import ti

Transformer = ti.lang.ast.ast_transformer.ASTTransformer


@dataclasses.dataclass(frozen=True)
class LoopFlags:
    """How `break` and `continue` reach a run-time loop."""

    is_going: Variable  # until a break
    is_skipping: Variable  # the rest of this iteration


class Call(ti.lang.ast.ast_transformer_utils.ASTTransformerContext):  # type: ignore[misc]
    def __init__(self, tracer: Tracer, core: object, function: Any, source: Source, arguments: Sequence[Any]) -> None:
        super().__init__(
            is_kernel=False,
            func=function,
            global_vars=kernels._get_global_vars(function.func),
            argument_data=arguments,
            file=source.file,
            src=source.lines,
            start_lineno=source.first_line,
            ast_builder=core,
        )
        self.tracer, self.source = tracer, source
        self.loop_flags: list[LoopFlags] = []
        self.local_scopes.append({})
        self._assigned: set[str] = set()

    def translate(self, node: ast.AST) -> Any:
        return ti.lang.ast.ast_transformer.build_stmt(self, node)

    def wrapper_of(self, node: ast.AST) -> str:
        """Which of `ti.static`, `ti.grouped` and `ti.ndrange` a node is a call of, if any."""
        return str(Transformer.get_decorator(self, node))

    def create_variable(self, name: str, value: object) -> None:
        super().create_variable(name, value)
        self._assigned.add(name)

    def get_var_by_name(self, name: str) -> Any:
        for scope in reversed(self.local_scopes):
            if name in scope:
                return scope[name]
        if name in self._assigned and name in self.source.local_names:
            problem = f"uses '{name}' outside the block that first assigns it. Give it a value before that block."
            self.tracer.refuse(problem, NameError)
        if name in self.global_vars:
            self.global_vars[name] = self.tracer.outside.variable(self.func.func, name, self.global_vars[name])
        return super().get_var_by_name(name)

    def get_pos_info(self, node: ast.AST) -> str:
        """The tracer adds positions to messages itself."""
        return ""
