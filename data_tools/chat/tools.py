"""Tool schemas and tool calls in the one form that chat templates expect, which is OpenAI's."""

from typing import Any

from data_tools.rows.cells import decoded, json_ready
from data_tools.rows.row import Row


def _without_nulls(value: Any, keep: tuple[str, ...] = ()) -> Any:
    """Drop null values: a table gives each object all the keys in its column, with null for those that it lacks."""
    if isinstance(value, dict):
        return {name: _without_nulls(v, keep) for name, v in value.items() if v is not None or name in keep}
    return [_without_nulls(inner, keep) for inner in value] if isinstance(value, list) else value


def _schema(tool: Any, row: Row) -> dict[str, Any] | None:
    if not isinstance(tool, dict):
        return None
    meant_nulls = () if row.origin == "arrow" else ("default", "const")
    tool = _without_nulls(json_ready(tool, row), meant_nulls)
    if "function" not in tool and "name" in tool and tool.get("type", "function") == "function":
        function = {"parameters" if name == "input_schema" else name: v for name, v in tool.items() if name != "type"}
        tool = {"type": "function", "function": function}
    if "function" in tool:
        function = tool["function"] = decoded(tool["function"])
        if not isinstance(function, dict):
            return None
        if "parameters" in function:
            function["parameters"] = decoded(function["parameters"])
    return tool


def schemas_of(value: Any, row: Row) -> list[Any] | None:
    """Convert a cell to a list of tool schemas, or return None if it holds something else."""
    found = decoded(value)
    schemas = [_schema(decoded(tool), row) for tool in (found if isinstance(found, list) else [found])]
    return None if None in schemas else schemas


def _declared(name: str, tools: list[Any] | None) -> dict[str, Any] | None:
    """Return the parameters of the tool with that name."""
    for function in (tool.get("function") for tool in tools or ()):
        if isinstance(function, dict) and function.get("name") == name and isinstance(function.get("parameters"), dict):
            return function["parameters"].get("properties")
    return None


def _arguments(given: Any, declared: dict[str, Any] | None, row: Row) -> Any:
    if not isinstance(given, dict):
        return decoded(given or {})
    arguments = json_ready(given, row)
    if row.origin == "arrow":
        return _without_nulls(arguments)
    if not isinstance(declared, dict):
        return arguments
    return {name: v for name, v in arguments.items() if v is not None or name in declared}  # JSON made from a table


def call_of(call: Any, row: Row, tools: list[Any] | None) -> dict[str, Any]:
    call = decoded(call)
    function = decoded(call.get("function") or call) if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise row.error("has a tool call without a name")
    outer = {name: value for name, value in call.items() if name != "function"}
    function = outer | {name: value for name, value in function.items() if value is not None}
    names = [name for name in ("arguments", "parameters", "args", "input") if function.get(name) is not None]
    for name in function.keys() - {"name", "id", "type", "index", *names[:1]}:
        if function[name]:
            row.note(f"with an unused key {name[:40]!r} in a tool call")
    arguments = _arguments(function[names[0]] if names else None, _declared(function["name"], tools), row)
    identity = {"id": call["id"]} if call.get("id") else {}
    return {**identity, "type": "function", "function": {"name": function["name"], "arguments": arguments}}
