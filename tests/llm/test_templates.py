"""Chats on the engine, against jinja2 and tokenizers as transformers uses them."""

import json

import pytest
from jinja2.sandbox import ImmutableSandboxedEnvironment
from tokenizers import Tokenizer, processors

import graphopt
from tests.llm.checkpoints import TEXT, make_checkpoint
from tests.support.llm import edit_json, engine_of
from tests.support.places import listing

CHAT = [
    {"role": "system", "content": "Be brief.\u3000"},
    {"role": "user", "content": "\u00a0 \u2003When's the ferry? "},
    {"role": "assistant", "content": 'At "7:45".'},
    {"role": "user", "content": "谢谢 {{ x }} <|begin|> again"},
]
EACH_TURN = (
    "{% for m in messages %}{% if m.role == 'user' %}{{ bos_token + '[ask] ' + m.content.strip() }}"
    "{% else %}{{ ' ' + m.content | trim + eos_token }}{% endif %}{% endfor %}"
)
TURNS = "{% for m in messages %}<|start|>{{ m.role }}: {{ m.content }}<|end|>{% endfor %}"
TEMPLATES = {
    "BOS is added to a text": "{{ bos_token + messages[0].content }}" + TURNS,
    "BOS starts each turn": "{{ bos_token }}" + EACH_TURN,
    "BOS is spelled out": "<|begin|>" + TURNS,
    "no BOS": TURNS,
    "what the engine misreads": """{{ bos_token }}
        {# a comment #}
        {% macro line(text, role='nobody') %}{{ role }}: {{ text }}{% endmacro %}
        {% set role = 'outer' %}{% set ending %} end\u00e9{% endset %}
        {% for m in messages %}
            {% if loop.index0 % 2 == 1 %}odd{% elif m['name'] is defined %}named{% else %}even{% endif %}
            {{ line(m.get('name') or m['content']) }} {{ 'last' if loop.revindex == 1 }} {{ '\\u263a' }}
            {{ (m.role + '-x').split('-') | join('+') }} {{ m.mood | default('calm') }}
        {% endfor %}
        {% if tools is none and True %}no tools{% endif %}{{ (messages | last).role }}{{ ending }}
""",
}


def llama_2_style(folder, style):
    """Its tokenizer starts each text with BOS. Each release of transformers saves that in another way."""
    make_checkpoint(folder, "biased")
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.post_processor = processors.TemplateProcessing("<|begin|> $A", special_tokens=[("<|begin|>", 0)])
    stored = json.loads(tokenizer.to_str())
    if style in ("first", "always"):
        space = {"type": "Metaspace", "replacement": "\u2581", "prepend_scheme": style, "split": False}
        stored |= {"normalizer": None, "pre_tokenizer": space}
    for token in stored["added_tokens"]:
        token["normalized"] = style == "normalized"
    (folder / "tokenizer.json").write_text(json.dumps(stored))
    return folder


def assert_the_originals_ids(checkpoint, template, output, texts=()):
    edit_json(checkpoint / "tokenizer_config.json", chat_template=template)
    graphopt.convert(checkpoint, output, plain=True)
    original = Tokenizer.from_file(str(checkpoint / "tokenizer.json"))
    jinja = ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True).from_string(template)
    with engine_of(output) as engine:
        for chat in (CHAT, CHAT[1:2], CHAT[1:]):
            prompt = jinja.render(messages=chat, tools=None, bos_token="<|begin|>", eos_token="<|end|>")
            assert engine.tokens(chat) == original.encode(prompt, add_special_tokens=False).ids
        for text in texts:
            assert engine.tokens(text) == original.encode(text).ids


@pytest.mark.parametrize("name", TEMPLATES)
def test_a_chat_gets_the_originals_ids(name, tmp_path):
    texts = [] if name == "no BOS" else [TEXT]
    assert_the_originals_ids(make_checkpoint(tmp_path / "in", "llama3"), TEMPLATES[name], tmp_path / "out", texts)


@pytest.mark.parametrize("style", ["prepend", "normalized", "first", "always"])
def test_a_space_follows_a_special_token_only_where_the_original_puts_one(style, tmp_path):
    texts = ["the tides", " the<|end|>tides <|end|> the", "<|start|>the"]
    template = "{{ bos_token }}" + EACH_TURN
    assert_the_originals_ids(llama_2_style(tmp_path / "in", style), template, tmp_path / "out", texts)


def test_a_template_may_decline_a_system_message(checkpoint, tmp_path):
    declining = "{% if messages[0].role == 'system' %}{{ raise_exception('no') }}{% endif %}"
    (checkpoint / "chat_template.jinja").write_text(declining + "{% generation %}Yes{% endgeneration %}")
    graphopt.convert(checkpoint, tmp_path / "out", plain=True)
    with engine_of(tmp_path / "out") as engine:
        assert engine.rendered(CHAT[1:]) == "Yes"


@pytest.mark.parametrize(
    ("template", "said"),
    [
        ("{{ messages[0].content | title }}", "one turn.*the filter `title`"),
        ("{% for m in messages %}{{ m.content }}{% if loop.index > 2 %}{% break %}{% endif %}{% endfor %}", "several"),
        ("{% if messages[0].role == 'system' %}{{ messages[0].content[:2] }}{% endif %}.", "a system message"),
        ("{% for m in messages %}", "not valid Jinja"),
        ("{{ raise_exception('no') }}", "every ordinary chat"),
        ("{{ messages.append(1) }}", "unsafe"),
    ],
)
def test_a_template_that_would_differ_is_refused(template, said, checkpoint, tmp_path):
    (checkpoint / "chat_template.jinja").write_text(template)
    with pytest.raises(graphopt.GraphoptError, match=rf"chat_template\.jinja.*{said}"):
        graphopt.convert(checkpoint, tmp_path / "out", plain=True)
    assert listing(tmp_path) == ["checkpoint"]
