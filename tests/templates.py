"""A chat template with tools and reasoning, for tiny models."""

import json

# Like Qwen3's, it drops the reasoning of turns before the last question, and it closes an empty
# thought in the prompt when thinking is off.
AGENT = """
{%- if tools %}<s>tools {{ tools | tojson }}</s>{{ '\n' }}{% endif %}
{%- set state = namespace(question=0) %}
{%- for m in messages[1:] if m.role == 'system' %}{{ raise_exception('Late system turn') }}
{%- endfor %}
{%- for m in messages %}{% if m.role == 'user' %}{% set state.question = loop.index %}{% endif %}
{%- endfor %}
{%- for m in messages %}
    {%- set parts = m.content.split('</think>') %}
    {%- set thought = m.reasoning_content or parts[:-1] | join | replace('<think>', '') %}
    {{- '<s>' + m.role + ' ' }}
    {%- if m.role == 'assistant' and loop.index > state.question and (thought or loop.last) %}
        {{- '<think>' + thought + '</think>' }}
    {%- endif %}
    {{- parts[-1] }}
    {%- for call in m.tool_calls %}
        {{- '<call>' + call.function.name }}{{ call.function.arguments | tojson }}</call>
    {%- endfor %}
    {{- '</s>\n' }}
{%- endfor %}
{%- if add_generation_prompt %}<s>assistant {{ '<think></think>' if not enable_thinking }}
{%- endif %}"""


def with_template(folder, template=AGENT):
    path = folder / "tokenizer_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"chat_template": template}))
    return folder
