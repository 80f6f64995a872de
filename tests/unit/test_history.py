"""Every history that OpenAI's client can send reaches the model whole, whatever its template insists on."""

import json
import re

import pytest

from tests.support import scripted

pytestmark = pytest.mark.both_transformers

ALTERNATING = """
{%- for one in messages %}
    {%- if one.role != loop.cycle('user', 'assistant') %}{{ raise_exception('Roles must alternate') }}{% endif %}
    {{- one.role }}:{{ one.content }}<|end|>
{%- endfor %}"""
ONE_CALL = """
{{- tools | tojson if tools }}
{%- for one in messages %}
    {%- if one.tool_calls and one.tool_calls | length > 1 %}{{ raise_exception('One call at a time') }}{% endif %}
    {{- one.role }}:{{ one.content }}{{ one.tool_calls[0].function | tojson if one.tool_calls }}<|end|>
{%- endfor %}"""
FUSSY = """
{%- for tool in tools or [] %}{{ tool.function.name + ': ' + tool.function.description }}{% endfor %}
{%- for one in messages %}
    {%- if one.role == 'system' and (not loop.first or messages[-1].role != 'user') %}{% continue %}{% endif %}
    {%- if one.role == 'user' and not loop.first and loop.previtem.role in ('user', 'tool') %}
        {{- raise_exception('An answer must come first') }}
    {%- endif %}
    {%- if one.role == 'assistant' and not (one.content or one.tool_calls) %}{{ raise_exception('Empty') }}{% endif %}
    {%- for call in one.tool_calls or [] %}
        {%- if call.id | length != 9 %}{{ raise_exception('An id has 9 characters') }}{% endif %}
        {%- for name, value in call.function.arguments | items %}{{ call.id }} {{ value }}{% endfor %}
    {%- endfor %}{{ one.role }}:{{ one.tool_call_id }}{{ one.content }}<|end|>
{%- endfor %}"""
DROPS_CALLS = (
    "{{ tools | tojson if tools }}{% for one in messages %}{{ one.role }}:{{ one.content }}<|end|>{% endfor %}"
)


def said(role, text):
    return {"role": role, "content": text}


def calls(*names, arguments='{"x": "Z%s"}', content=None):
    made = [
        {"id": f"call_{one * 9}", "type": "function", "function": {"name": "f", "arguments": arguments % one}}
        for one in names
    ]
    return {"role": "assistant", "content": content, "tool_calls": made}


def result(name):
    return {"role": "tool", "tool_call_id": f"call_{name * 9}", "content": [{"type": "text", "text": f"Zof{name}"}]}


USER, AGAIN, ANSWER = said("user", "Z1"), said("user", "Z2"), said("assistant", "Z3")
HISTORIES = [
    [said("developer", "Zs"), USER, calls("a", "b", content="Zw"), result("b"), result("a")],
    [USER, calls("a"), result("a"), calls("b", "c"), result("b"), result("c"), ANSWER, AGAIN],
    [USER, calls("a"), result("a"), AGAIN],
    [USER, calls("a", "b"), result("a"), AGAIN, result("b")],
    [USER, calls("a", arguments='{"Z%s'), result("a")],
    [USER, calls("a", "b")],
    [USER, AGAIN, ANSWER, said("assistant", "Z4"), said("user", "Z5")],
    [ANSWER, USER, said("assistant", None), AGAIN],
    [said("system", "Zs"), said("system", "Zt"), USER, ANSWER, said("system", "Zu"), AGAIN],
    [said("system", "Zs")],
    [USER, {"role": "assistant", "content": [{"type": "refusal", "refusal": "Zr"}]}, AGAIN],
    [USER, {"role": "assistant", "function_call": {"name": "f", "arguments": '{"x": "Za"}'}}, said("function", "Zof")],
]


@pytest.mark.parametrize("template", [ALTERNATING, ONE_CALL, FUSSY, DROPS_CALLS], ids=range(4))
def test_nothing_is_refused_or_lost(tmp_path, template):
    tools = [{"type": "function", "function": {"name": "Ztool"}}]
    with scripted.speaker(tmp_path, template=template) as model:
        for history in HISTORIES:
            model.says("Hi<|end|>").chat.completions.create(model="any", messages=history, tools=tools, temperature=0)
            words = re.findall(r"Z(?:tool|of.?|.)", json.dumps([history, tools]).replace('"', " "))
            assert [word for word in words if word.strip() not in model.prompt] == [], history
            results = re.findall(r"Zof\w", model.prompt)
            assert results == sorted(results)


def test_only_the_message_that_the_caller_names_goes_on(tmp_path):
    with scripted.speaker(tmp_path, template=ALTERNATING + "{{ 'assistant:' if add_generation_prompt }}") as model:
        create = model.says("Hi<|end|>").chat.completions.create
        create(model="any", messages=[USER, calls("a"), ANSWER, result("a")])
        assert model.prompt.endswith("Z3<|end|>assistant:")
        create(model="any", messages=[USER, AGAIN, said("assistant", "")], extra_body={"continue_final_message": True})
        assert model.prompt.startswith("user:Z1\n\nZ2<|end|>assistant:")

        in_parts = calls("a", content=[{"type": "text", "text": "Zw"}])
        model.client.invoke({"inputs": [USER, in_parts, AGAIN]})
        assert "assistant:Zw<tool_call>" in model.prompt
