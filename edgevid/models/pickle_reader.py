"""Read the data in a pickle without importing or calling anything that it names.

`pickle.Unpickler` calls the functions that a pickle names. This module interprets the opcodes
itself: it builds scalars, strings, tuples, lists and dicts, and passes each call to a function
of the caller's, with the callable's dotted name as a string.
"""

import pickletools
from collections.abc import Callable
from dataclasses import dataclass
from typing import IO, Any

_LITERAL_OPCODES = {
    *("INT", "BININT", "BININT1", "BININT2", "LONG", "LONG1", "LONG4", "FLOAT", "BINFLOAT"),
    *("STRING", "BINSTRING", "SHORT_BINSTRING"),  # Python 2's str, which is decoded as Latin-1
    *("UNICODE", "BINUNICODE", "SHORT_BINUNICODE", "BINUNICODE8"),
    *("BINBYTES", "SHORT_BINBYTES", "BINBYTES8", "BYTEARRAY8"),
}
_CONSTANT_OPCODES = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False, "EMPTY_TUPLE": ()}
_SCALAR_TYPES = (str, int, float, bytes, type(None))
# A pickle can reuse a memoized value for two bytes, so the work per use must be bounded.
_MAX_KEY_ITEM_COUNT = 16
_MAX_GLOBAL_NAME_LENGTH = 1024


@dataclass(frozen=True)
class GlobalName:
    """A class or function that the pickle names. It is never imported."""

    dotted_name: str

    def __post_init__(self) -> None:
        if len(self.dotted_name) > _MAX_GLOBAL_NAME_LENGTH:
            raise ValueError(f"a global has a name of {len(self.dotted_name)} characters")


class StubObject(dict[Any, Any]):
    """Replaces an object that is not plain data. Of a dict subclass, it keeps the items."""


def read_pickle(
    file: IO[bytes],
    call_global: Callable[[str, tuple[Any, ...]], Any],
    load_persistent_id: Callable[[Any], Any],
) -> Any:
    """Read one pickle, and leave `file` at the byte after it.

    `call_global(dotted_name, arguments)` returns the value of a call. The state that a pickle
    sets on an object afterwards is discarded. Raises ValueError if the pickle is malformed.
    """
    interpreter = _Interpreter(call_global, load_persistent_id)
    for opcode, argument, offset in pickletools.genops(file):
        try:
            interpreter.execute_opcode(opcode.name, argument)
        except (LookupError, TypeError) as error:
            raise ValueError(f"invalid operands for {opcode.name} at byte {offset}") from error
    return interpreter.result


def create_dict(keys_and_values: list[Any]) -> dict[Any, Any]:
    """Build a dict from [key, value, key, value, ...], omitting keys that are not plain data."""
    pairs = zip(keys_and_values[::2], keys_and_values[1::2], strict=True)
    return {key: value for key, value in pairs if _is_plain_key(key)}


def _is_plain_key(key: Any) -> bool:
    """Hashing a deeply nested tuple overflows the C stack, so a tuple key must be flat."""
    items = key if type(key) is tuple else (key,)
    return len(items) <= _MAX_KEY_ITEM_COUNT and all(isinstance(x, _SCALAR_TYPES) for x in items)


class _Interpreter:
    """The pickle virtual machine, as `pickletools.opcodes` documents it."""

    def __init__(
        self,
        call_global: Callable[[str, tuple[Any, ...]], Any],
        load_persistent_id: Callable[[Any], Any],
    ) -> None:
        self.result: Any = None
        self._call_global = call_global
        self._load_persistent_id = load_persistent_id
        self._stack: list[Any] = []
        self._outer_stacks: list[list[Any]] = []  # one for each open MARK
        self._memo: dict[int, Any] = {}

    def execute_opcode(self, name: str, argument: Any) -> None:
        stack = self._stack
        match name:
            case _ if name in _LITERAL_OPCODES:
                stack.append(argument)
            case _ if name in _CONSTANT_OPCODES:
                stack.append(_CONSTANT_OPCODES[name])
            case "PUT" | "BINPUT" | "LONG_BINPUT":
                self._memo[argument] = stack[-1]
            case "MEMOIZE":
                self._memo[len(self._memo)] = stack[-1]
            case "GET" | "BINGET" | "LONG_BINGET":
                stack.append(self._memo[argument])
            case "MARK":
                self._outer_stacks.append(stack)
                self._stack = []
            case "TUPLE":
                items = self._pop_to_mark()
                self._stack.append(tuple(items))
            case "TUPLE1" | "TUPLE2" | "TUPLE3":
                stack.append(tuple(self._pop_items(int(name[-1]))))
            case "EMPTY_LIST":
                stack.append([])
            case "EMPTY_DICT":
                stack.append({})
            case "EMPTY_SET":
                stack.append(StubObject())
            case "APPEND" | "APPENDS" | "ADDITEMS":
                items = self._pop_items(1) if name == "APPEND" else self._pop_to_mark()
                if not isinstance(self._stack[-1], StubObject):
                    list.extend(self._stack[-1], items)
            case "SETITEM" | "SETITEMS":
                items = self._pop_items(2) if name == "SETITEM" else self._pop_to_mark()
                dict.update(self._stack[-1], create_dict(items))
            case "GLOBAL":
                stack.append(GlobalName(argument.replace(" ", ".")))
            case "STACK_GLOBAL":
                stack.append(GlobalName(".".join(self._pop_items(2))))
            case "REDUCE" | "NEWOBJ" | "NEWOBJ_EX":
                function, arguments, *_ = self._pop_items(3 if name == "NEWOBJ_EX" else 2)
                if isinstance(function, GlobalName) and type(arguments) is tuple:
                    stack.append(self._call_global(function.dotted_name, arguments))
                else:
                    stack.append(StubObject())
            case "OBJ" | "INST" | "FROZENSET":
                self._pop_to_mark()
                self._stack.append(StubObject())
            case "BINPERSID":
                stack.append(self._load_persistent_id(stack.pop()))
            case "BUILD" | "POP":
                stack.pop()
            case "POP_MARK":
                self._pop_to_mark()
            case "STOP":
                self.result = stack.pop()
            case "PROTO" | "FRAME":
                pass
            case _:
                raise ValueError(f"unsupported pickle opcode {name}")

    def _pop_items(self, count: int) -> list[Any]:
        return [self._stack.pop() for _ in range(count)][::-1]

    def _pop_to_mark(self) -> list[Any]:
        items, self._stack = self._stack, self._outer_stacks.pop()
        return items
