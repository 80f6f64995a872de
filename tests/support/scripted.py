"""A chat model that says what a test tells it to, and OpenAI's client for it.

It is a real tiny model on a stock pipeline, with a logits processor that favours the next token of a given text. So
templates, grammars, end tokens and the output path all work as they do for any model.
"""

import contextlib

import httpx2
import openai
import transformers

from sagemaker_hf_inference.testing import Client
from tests.support import models

SCRIPT = """
import transformers
from tests.support.scripted import voice
def load_fn(model_dir):
    processors = transformers.LogitsProcessorList([voice])
    return transformers.pipeline("text-generation", model_dir, logits_processor=processors)
"""
# Its turns end with a token that the model's configuration does not name.
THINKING_TEMPLATE = """
{%- if tools %}<|turn|>system: tools {{ tools | tojson }} in <tool_call> tags<|end|>{% endif %}
{%- for message in messages %}<|turn|>{{ message.role }}:
    {%- if message.reasoning_content %}<think>{{ message.reasoning_content }}</think>{% endif %}{{ message.content }}
    {%- for call in message.tool_calls or [] %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}<|end|>
{%- endfor %}
{%- if add_generation_prompt %}<|turn|>assistant:
    {%- if enable_thinking is defined %}<think>{{ '\n' if enable_thinking else '</think>' }}{% endif %}
{%- endif %}"""
SPECIAL = ["<|turn|>", "<|end|>", "[TOOL_CALLS]", "[ARGS]", "<|python_tag|>", "<|tool_call>", "<tool_call|>", '<|"|>']
ADDED = ["<think>", "</think>", "<tool_call>", "</tool_call>"]


class Voice:
    """It follows one sequence at a time. When a grammar forbids its token, it offers the same one again."""

    def __init__(self):
        self.answers, self.prompts, self._row, self._left = [], [], [], []

    def __call__(self, input_ids, scores):
        row = input_ids[0].tolist()
        if row[:-1] != self._row:
            self.prompts.append(row)
            self._left = list(self.answers.pop(0) if len(self.answers) > 1 else self.answers[0])
        elif self._left[:1] == row[-1:]:
            del self._left[0]
        self._row = row
        scores[:, self._left[:1]] += 100
        return scores


voice = Voice()


def save_model(folder, template=THINKING_TEMPLATE, special=SPECIAL, added=ADDED, **saved):
    tokenizer = transformers.AutoTokenizer.from_pretrained(models.from_hub(models.GENERATION), **saved)
    tokenizer.add_tokens(added)
    tokenizer.add_tokens(special, special_tokens=True)
    tokenizer.chat_template = template
    sizes = {"vocab_size": len(tokenizer), "hidden_size": 8, "num_attention_heads": 2, "num_hidden_layers": 1}
    ends = {"bos_token_id": 50256, "eos_token_id": 50256, "pad_token_id": None, "max_position_embeddings": 1024}
    models.tiny("LlamaForCausalLM", **sizes | ends).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return tokenizer


def openai_for(client):
    """OpenAI's client, connected to a `testing.Client`."""

    def send(request):
        answer = client.request(request.method, request.url.path, request.content, headers=request.headers)
        return httpx2.Response(answer.status_code, headers=dict(answer.headers), content=answer.content)

    http = httpx2.Client(transport=httpx2.MockTransport(send))
    return openai.OpenAI(base_url="http://localhost/v1", api_key="none", max_retries=0, http_client=http)


class Speaker:
    def __init__(self, client, tokenizer):
        self.client, self.tokenizer, self.openai = client, tokenizer, openai_for(client)

    def says(self, *answers):
        """One text for each of the next requests. The last is repeated."""
        voice.__init__()
        voice.answers = [self.tokenizer.encode(text) for text in answers]
        return self.openai

    @property
    def prompt(self):
        return self.tokenizer.decode(voice.prompts[-1])


@contextlib.contextmanager
def speaker(folder, hooks="", **options):
    tokenizer = save_model(folder, **options)
    with Client(models.with_script(folder, SCRIPT + hooks), engine="torch") as client:
        yield Speaker(client, tokenizer)
