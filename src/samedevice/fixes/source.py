"""The syntax tree of a source file, addressed by `Location`."""

import ast
import functools
import linecache
import warnings
from collections.abc import Iterator

from samedevice.findings.location import Location

Located = ast.expr | ast.stmt
Function = ast.FunctionDef | ast.AsyncFunctionDef


class Source:
    def __init__(self, path: str, text: str) -> None:
        self.path = path
        self._text = text
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # Python gave them when it compiled the file
            self.tree = ast.parse(text)
        self._parents = {
            child: node for node in ast.walk(self.tree) for child in ast.iter_child_nodes(node)
        }

    @staticmethod
    def of(location: Location) -> "Source | None":
        """None if the text is gone, or never was in a file."""
        return _parse(location.path, "".join(linecache.getlines(location.path)))

    def node_at(self, location: Location) -> Located | None:
        """The smallest node that ends where `location` does and covers it.

        Of a method call over several lines, Python's positions cover only the tail.
        """
        start, end = (location.line, location.column), (location.end_line, location.end_column)
        found = None
        for node in ast.walk(self.tree):  # outer nodes first
            if isinstance(node, Located) and node.end_lineno == location.end_line:
                span = self.locate(node)
                if (span.line, span.column) <= start and (span.end_line, span.end_column) == end:
                    found = node
        return found

    def locate(self, node: Located, function: str = "") -> Location:
        lines = (node.lineno, node.end_lineno or node.lineno)
        return Location.from_offsets(
            self.path, lines, (node.col_offset, node.end_col_offset), function
        )

    def text(self, node: ast.AST) -> str:
        return ast.get_source_segment(self._text, node) or ast.unparse(node)

    def ancestors(self, node: ast.AST) -> Iterator[ast.AST]:
        while (node := self._parents.get(node)) is not None:  # type: ignore[assignment]
            yield node

    def parent(self, node: ast.AST) -> ast.AST | None:
        return self._parents.get(node)

    def statement(self, node: Located) -> ast.stmt:
        return next(n for n in (node, *self.ancestors(node)) if isinstance(n, ast.stmt))

    def function(self, node: ast.AST) -> Function | None:
        return next((n for n in self.ancestors(node) if isinstance(n, Function)), None)


@functools.lru_cache(maxsize=32)
def _parse(path: str, text: str) -> Source | None:
    try:
        return Source(path, text) if text else None
    except (SyntaxError, ValueError):
        return None


def find_node(location: Location | None) -> tuple[Source, Located] | None:
    source = Source.of(location) if location else None
    node = source.node_at(location) if source and location else None
    return (source, node) if source and node else None


def names_read(node: ast.AST) -> list[ast.Name]:
    return [n for n in ast.walk(node) if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Load)]
