"""--chat-template: the built-in templates, and giving a model's tokenizer one."""

import re
from pathlib import Path
from typing import Any

from common.models.source import Source
from data_tools.rows.cells import decoded
from data_tools.rows.text_files import open_text
from onepan.errors import require
from onepan.weights import vocab


def template_of(header: str, ending: str, opening: str) -> str:
    """Build a chat template with tool calls from a message's header and ending, and the text that opens an answer."""
    return (
        "{% if tools %}{% set messages = [{'role': 'system', 'content': 'Tools: ' ~ (tools | tojson)}] + messages %}"
        "{% endif %}{% for m in messages %}" + header + "{{ m.content }}{% for call in m.tool_calls or [] %}"
        "<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}" + ending + "{% endfor %}"
        "{% if add_generation_prompt %}" + opening + "{% endif %}"
    )


TEMPLATES = {
    "chatml": template_of("<|im_start|>{{ m.role }}\n", "<|im_end|>\n", "<|im_start|>assistant\n"),
    "plain": template_of("{{ m.role | capitalize }}:\n", "{{ eos_token }}\n", "Assistant:\n"),
}
MARKER = re.compile(r"<\|[\w-]+\|>|<(?:start|end)_of_turn>")


def options_of(text: str | None) -> dict[str, Any]:
    """Parse --chat-template-kwargs."""
    options = decoded(text) if text else {}
    require(isinstance(options, dict), """--chat-template-kwargs takes a JSON object: '{"enable_thinking": false}'""")
    return dict(options)


def set_template(source: Source, choice: str | None) -> None:
    """Apply --chat-template (chatml, plain, none, a Jinja file or a model to borrow from), adding missing markers."""
    if choice is None:
        return
    tokenizer = source.tokenizer
    if choice == "none":
        tokenizer.chat_template = None
        return
    if choice in TEMPLATES:
        template = "{{ bos_token }}" * len(vocab.leading_ids(tokenizer)) + TEMPLATES[choice]
    elif Path(choice).is_file():
        with open_text(Path(choice)) as file:
            template = file.read(2**20)
    else:
        lender = Source(choice, source.trust_remote_code, source.cache_dir, flag="--chat-template").tokenizer
        require(lender.chat_template, f"--chat-template {choice} has no chat template")
        template = lender.get_chat_template()
    tokenizer.chat_template = template
    source.new_tokens = sorted(set(MARKER.findall(template)) - set(tokenizer.get_vocab()))
    tokenizer.add_tokens(source.new_tokens, special_tokens=True)
