"""What an edit may name at a place in the source, on every path that leads there."""

import ast
from collections.abc import Iterator

from samedevice.fixes.edits import call_text, is_a_move, receiver_of
from samedevice.fixes.source import Function, Source, called_name, root_name

_OF_TENSORS = frozenset(
    {"shape", "size", "dtype", "device", "dim", "ndim", "numel", "grad", "detach", "float", "long"}
    | {"view", "reshape", "unsqueeze", "squeeze", "permute", "transpose"}
)
_COMPREHENSIONS = ast.ListComp | ast.SetComp | ast.DictComp | ast.GeneratorExp


class Scope:
    def __init__(self, source: Source, node: ast.AST) -> None:
        self._source, self._node = source, node
        self.function = source.function(node)
        self.parameters = _required_parameters(self.function) if self.function else []
        self.local_names = list(dict.fromkeys(self._bound_before()))
        """Nearest binding first. At a module's top level, its globals."""
        shadowing = all_bound(self.function) if self.function else set()
        top_level = _surely_bound(source.tree.body) if self.function else []
        self.global_names = [name for name in top_level if name not in shadowing]

    def _bound_before(self) -> Iterator[str]:
        child = self._node
        for parent in self._source.ancestors(self._node):
            block = self._source.block(child)
            is_outer = isinstance(parent, ast.Module) and self.function is not None
            if block and not is_outer and not isinstance(parent, ast.ClassDef):
                yield from reversed(_surely_bound(block[: block.index(child)]))  # type: ignore[arg-type]
            if isinstance(parent, ast.For) and child in parent.body:
                yield from bound_by(parent.target)
            elif isinstance(parent, _COMPREHENSIONS) and child not in parent.generators:
                yield from (name for loop in parent.generators for name in bound_by(loop.target))
            elif (isinstance(parent, Function) and child in parent.body) or (
                isinstance(parent, ast.Lambda) and child is parent.body
            ):
                yield from _required_parameters(parent)
            child = parent

    def references(self) -> list[ast.expr]:
        """Names, attributes and items that can be read here. The closest to hand come first."""
        statement = self._source.statement(self._node)
        measured = [found for found in _measured(self._node) if isinstance(found, ast.Name)]
        names = [ast.Name(name) for name in (*self.parameters, *self.local_names)]
        nearby = [*_read(self._node), *([] if _has_block(statement) else _read(statement))]
        others = _read(self.function or self._source.tree)
        found = [
            *(n for n in measured if self._is_sure_to_run(n)),
            *(n for n in (*nearby, *names, *others) if root_name(n) in self.local_names),
        ]
        return list({ast.unparse(reference): reference for reference in found}.values())

    def callee(self) -> ast.expr | None:
        """`self.head` for the `x` of `self.head(x)`."""
        call = self._source.parent(self._node)
        return call.func if isinstance(call, ast.Call) and self._node in call.args else None

    def spelling(self, reference: ast.expr) -> str:
        """As the file has it, with its own quotes."""
        is_one_line = getattr(reference, "lineno", 0) == getattr(reference, "end_lineno", None)
        return self._source.text(reference) if is_one_line else ast.unparse(reference)

    def reads(self, reference: str | None) -> bool:
        """Whether the function, or else the file's top level, reads it anywhere."""
        return any(self.spelling(n) == reference for n in _read(self.function or self._source.tree))

    def is_moved_later(self, reference: str) -> bool:
        """Whether its device at the end of the function says nothing of its device here."""
        line = self._source.statement(self._node).lineno
        moves = filter(is_a_move, _own_nodes(self.function or self._source.tree))
        moved = (receiver_of(move, "to", "cuda") for move in moves)
        return any(t and t.lineno >= line and ast.unparse(t) == reference for t in moved)

    def _is_sure_to_run(self, inner: ast.AST) -> bool:
        for parent in self._source.ancestors(inner):
            if isinstance(parent, ast.IfExp | ast.BoolOp | ast.Lambda | _COMPREHENSIONS):
                return False
            if parent is self._node:
                return isinstance(parent, ast.expr)
        return False

    def evident_tensors(self) -> list[str]:
        """The references that the function itself treats as tensors."""
        if self.function is None:
            return []
        evident = {ast.unparse(found) for found in _measured(self.function)}
        for argument in self.function.args.args:
            if argument.annotation and ast.unparse(argument.annotation).endswith("Tensor"):
                evident.add(argument.arg)
        if self.function.name in ("forward", "backward"):
            evident.update(self.parameters[1:2])
        return [text for text in map(ast.unparse, self.references()) if text in evident]

    def device_variables(self) -> list[ast.expr]:
        """What the file elsewhere passes as a device, such as `args.device`. Never a literal."""
        source, known = self._source, {*self.local_names, *self.global_names}
        given = [
            keyword.value
            for call in source.calls
            for keyword in call.keywords
            if keyword.arg == "device"
        ]
        given += (call.args[0] for call in source.calls if called_name(call) == "to" and call.args)
        holder, tensors = source.class_of(self._node), self.evident_tensors()
        found: dict[str, ast.expr] = {}
        for value in (ast.Name("device"), *given):
            root = root_name(value)
            if root in known and (root != "self" or source.class_of(value) is holder):
                found.setdefault(getattr(value, "id", None) or ast.unparse(value), value)
        taken = {f"{tensor}.device" for tensor in tensors}
        return [value for text, value in found.items() if text not in taken and "dtype" not in text]


def _has_block(statement: ast.stmt) -> bool:
    return hasattr(statement, "body")


def _own_nodes(scope: ast.AST) -> list[ast.AST]:
    """Not those of the functions and classes that it defines, whose names mean other things."""
    nodes = [scope]
    for node in nodes:
        nodes += (
            n for n in ast.iter_child_nodes(node) if not isinstance(n, Function | ast.ClassDef)
        )
    return nodes


def _read(node: ast.AST) -> list[ast.expr]:
    chains = (
        n for n in _own_nodes(node) if isinstance(n, ast.Name | ast.Attribute | ast.Subscript)
    )
    return [n for n in chains if isinstance(n.ctx, ast.Load) and root_name(n)]


def _measured(node: ast.AST) -> list[ast.expr]:
    return [
        inner.value
        for inner in ast.walk(node)
        if isinstance(inner, ast.Attribute)
        and inner.attr in _OF_TENSORS
        and root_name(inner.value)
        and ast.unparse(inner.value) not in ("self", "torch")
    ]


def _required_parameters(function: Function | ast.Lambda) -> list[str]:
    """Not those that default to None: this run may have passed a tensor, and the next may not."""
    arguments = function.args
    positional = [*arguments.posonlyargs, *arguments.args]
    defaults = [None] * (len(positional) - len(arguments.defaults)) + arguments.defaults
    pairs = zip(
        [*positional, *arguments.kwonlyargs], [*defaults, *arguments.kw_defaults], strict=True
    )
    return [
        argument.arg
        for argument, default in pairs
        if not (isinstance(default, ast.Constant) and default.value is None)
    ]


def bound_by(target: ast.AST) -> list[str]:
    names = (node for node in ast.walk(target) if isinstance(node, ast.Name))
    return [name.id for name in names if isinstance(name.ctx, ast.Store) and name.id != "_"]


def all_bound(function: Function) -> set[str]:
    parameters = {node.arg for node in ast.walk(function.args) if isinstance(node, ast.arg)}
    return {*bound_by(function), *parameters}


def _surely_bound(statements: list[ast.stmt]) -> list[str]:
    names: list[str] = []
    for statement in statements:
        match statement:
            case ast.Assign(value=ast.Constant(value=None)):
                pass  # it waits for a branch to give it a value
            case ast.Assign(targets=targets):
                names += (name for target in targets for name in bound_by(target))
            case ast.AnnAssign(target=target, value=ast.expr()):
                names += bound_by(target)
            case ast.With(body=body):
                names += _surely_bound(body)
            case ast.If(body=body, orelse=otherwise):
                names += (name for name in _surely_bound(body) if name in _surely_bound(otherwise))
            case ast.Delete(targets=targets):
                deleted = set(map(ast.unparse, targets))
                names = [name for name in names if name not in deleted]
    return names


def only_value(source: Source, name: ast.Name) -> ast.expr | None:
    """What `name` holds, if its function or else its module assigns to it just once."""
    for scope in filter(None, (source.function(name), source.tree)):
        stores = [n for n in ast.walk(scope) if isinstance(n, ast.Name) and n.id == name.id]
        stores = [store for store in stores if isinstance(store.ctx, ast.Store)]
        if stores:
            statement = source.parent(stores[0])
            return statement.value if len(stores) == 1 and type(statement) is ast.Assign else None
    return None


def unconditional_moves(source: Source) -> Iterator[tuple[str, object]]:
    """Each `.cuda()` or `.to("cuda:1")` under no `if` but a main guard, and its device."""
    for call in source.calls:
        device = call.args[0] if call.args else ast.Constant("cuda")
        if not isinstance(device, ast.Constant) or not is_a_move(call) or call.keywords:
            continue
        branches = (n for n in source.ancestors(call) if isinstance(n, ast.If | ast.IfExp))
        if all("__name__" in ast.unparse(branch.test) for branch in branches):
            yield call_text(source, call), device.value
