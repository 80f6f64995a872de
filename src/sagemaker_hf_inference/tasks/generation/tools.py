"""Tell a model of tools when its chat template knows none, and so would leave them out without a word."""

import json
from typing import Any

_INSTRUCTIONS = (
    "You can use these tools:\n{tools}\n"
    "To use one, answer with only this: "
    '<tool_call>{{"name": the name of the tool, "arguments": an object with its arguments}}</tool_call>'
)


def knows_tools(tokenizer: Any) -> bool:
    return "tools" in str(tokenizer.chat_template)


def with_tools_as_text(messages: list[dict[str, Any]], tools: list[dict[str, Any]] | None) -> list[dict[str, Any]]:
    """The chat with its calls and their results as plain messages, and the tools in its first."""
    if not tools and not any(message.get("tool_calls") for message in messages):
        return messages
    first, *others = map(_as_text, messages)
    return [_with_instructions(first, tools) if tools else first, *others]


def _with_instructions(message: dict[str, Any], tools: list[dict[str, Any]]) -> dict[str, Any]:
    """The message with the tools described after a system's own words, or before anyone else's."""
    listed = "\n".join(json.dumps(tool.get("function", tool), ensure_ascii=False) for tool in tools)
    instructions = _INSTRUCTIONS.format(tools=listed)
    content: Any = message["content"] or ""
    is_system = message["role"] == "system"
    added: Any = f"\n\n{instructions}" if is_system else f"{instructions}\n\n"
    if isinstance(content, list):
        added = [{"type": "text", "text": added}]
    return message | {"content": content + added if is_system else added + content}


def _as_text(message: dict[str, Any]) -> dict[str, Any]:
    if message["role"] == "tool":
        return {"role": "user", "content": f"<tool_response>{message['content']}</tool_response>"}
    if not isinstance(calls := message.get("tool_calls"), list):
        return message
    functions = (call.get("function", call) if isinstance(call, dict) else call for call in calls)
    written = "".join(f"<tool_call>{json.dumps(one, ensure_ascii=False)}</tool_call>" for one in functions)
    return {"role": message["role"], "content": f"{message['content'] or ''}{written}"}
