"""Put every question into the same frame, whether it comes as a text or as a chat, whole or streamed."""

import json

CHAT_HOOKS = True  # an OpenAI call on /invocations also reaches the hook as {"inputs": messages, "parameters": ...}

RULES = "You are the help desk of a ferry company. Answer in one or two sentences."
TEMPLATE = "A passenger asks: {question}"


def preprocess_fn(input_data, content_type):
    request = json.loads(input_data)
    given = request["inputs"]
    *earlier, last = [{"role": "user", "content": given}] if isinstance(given, str) else given
    if last["role"] == "user":
        last = last | {"content": TEMPLATE.format(question=last["content"])}
    earlier = [message for message in earlier if message["role"] != "system"]
    parameters = {"return_full_text": False, **request.get("parameters", {})}
    return request | {"inputs": [{"role": "system", "content": RULES}, *earlier, last], "parameters": parameters}
