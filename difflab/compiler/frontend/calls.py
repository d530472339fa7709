"""One call of a function in kernel source, with its variables by name."""

import ast
import dataclasses
from collections.abc import Sequence
from typing import Any

from difflab.compiler.frontend.internals import kernels
from difflab.compiler.frontend.source import Source
from difflab.compiler.frontend.tracer import Tracer
from difflab.compiler.frontend.variables import Scope, Variable
from difflab.language import ti

Transformer = ti.lang.ast.ast_transformer.ASTTransformer


@dataclasses.dataclass(frozen=True)
class ExitFlags:
    """How `break`, `continue` and `return` reach a loop, or the body of a function."""

    is_going: Variable  # until a break or return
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
        self.tracer, self.source, self.scope = tracer, source, tracer.scopes.current
        self.exits: list[ExitFlags] = []  # the function's own, and then those of the loops that are being traced
        self.result: Any = None
        self.has_result = False
        self.local_scopes.append({})
        self._assigned: set[str] = set()
        self._declared_in: dict[tuple[int, str], Scope] = {}  # by the depth of a block, and a name in it

    def translate(self, node: ast.AST) -> Any:
        return ti.lang.ast.ast_transformer.build_stmt(self, node)

    def wrapper_of(self, node: ast.AST) -> str:
        """Which of `ti.static`, `ti.grouped` and `ti.ndrange` a node is a call of, if any."""
        return str(Transformer.get_decorator(self, node))

    def create_variable(self, name: str, value: object) -> None:
        """In the innermost block."""
        self.local_scopes[-1][name] = value
        self._declared_in[len(self.local_scopes) - 1, name] = self.tracer.scopes.current
        self._assigned.add(name)

    def rebind(self, name: str, value: object) -> bool:
        """Give a name another meaning, unless only a run could tell which it has afterwards. Returns whether it did."""
        depth = max(depth for depth, names in enumerate(self.local_scopes) if name in names)
        is_certain = self._declared_in[depth, name] is self.tracer.scopes.current
        if is_certain:
            self.local_scopes[depth][name] = value
        return is_certain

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

    def is_reference(self, name: str) -> bool:
        """Whether it is a parameter through which the caller's variable is assigned."""
        return any(own.name == name and isinstance(own.annotation, ti.template) for own in self.func.arguments)

    def get_pos_info(self, node: ast.AST) -> str:
        """The tracer adds positions to messages itself."""
        return ""
