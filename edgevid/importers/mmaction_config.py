"""Read mmaction2's configuration, which is Python source, as data. It is parsed and never run."""

import ast
import warnings
from typing import Any

MAX_CHARACTERS = 1_000_000


class _Computed:
    """A value that only running the text would give."""

    def __repr__(self) -> str:
        return "computed by code"


COMPUTED = _Computed()


def parse_config(text: str) -> dict[str, Any]:
    """Its top-level assignments. Raises ValueError if it is not Python."""
    if len(text) > MAX_CHARACTERS:
        raise ValueError(f"it is longer than {MAX_CHARACTERS:,} characters")
    values: dict[str, Any] = {}
    try:
        with warnings.catch_warnings():
            # Windows paths in the user's file. Python 3.12 changed the category and 3.14 the text.
            warnings.filterwarnings("ignore", ".*invalid (octal )?escape sequence")
            statements = ast.parse(text).body
        for statement in statements:
            match statement:
                case ast.Assign(targets=[ast.Name(id=name)], value=value):
                    values[name] = _value(value, values)
    except (SyntaxError, RecursionError, MemoryError) as error:
        raise ValueError(f"it is not Python: {error}") from error
    return values


def _value(node: ast.expr, known: dict[str, Any]) -> Any:
    pairs: list[tuple[Any, ast.expr]]
    match node:
        case ast.Constant(value=value):
            return value
        case ast.UnaryOp(op=ast.USub(), operand=ast.Constant(value=int(number) | float(number))):
            return -number
        case ast.Name(id=name):
            return known.get(name, COMPUTED)
        case ast.List(elts=items) | ast.Tuple(elts=items):
            return [_value(item, known) for item in items]
        case ast.Call(func=ast.Name(id="dict"), args=[], keywords=keywords):
            pairs = [(keyword.arg, keyword.value) for keyword in keywords]
        case ast.Dict(keys=keys, values=items):
            pairs = [(k and str(_value(k, known)), v) for k, v in zip(keys, items, strict=True)]
        case _:
            return COMPUTED
    mapping: dict[str, Any] = {}
    for key, item in pairs:
        found = _value(item, known)
        if key is None and not isinstance(found, dict):  # ** of something unknown
            return COMPUTED
        mapping.update(found if key is None else {key: found})
    if isinstance(kind := mapping.get("type"), str) and kind.startswith("mmaction."):
        mapping["type"] = kind.rpartition(".")[2]  # newer configurations name a class in full
    return mapping


def lookup(config: Any, path: str, default: Any = None) -> Any:
    """The value at a path such as "model.backbone.depth"."""
    for key in path.split("."):
        if config is COMPUTED:
            break
        if not isinstance(config, dict) or config.get(key) is None:
            return default
        config = config[key]
    return config
