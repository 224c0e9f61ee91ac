"""The texts and chats on which the engine is compared with a checkpoint's own tokenizer and template."""

# ruff: noqa: RUF001

from graphopt.llm.texts import Chat

TEXTS = [
    "",
    " ",
    "Hello",
    " Hello, world! It's 7:45; we'll see. I'M HERE, they'RE not. O'Neill's camelCaseName and HTTPServer",
    "  two spaces,   three\tand a tab \n\n\n the end  ",
    "\nline one  \nline two\r\n\r\n    indented\n\t\t\n",
    "1 12 123 1234 1234567.89 0x1F 3rd ½ x² ٣٤٥٦ Ⅻ $5 50% (a+b)*c=d ...?! --- <b>bold</b>",
    "def f(x):\n    return {'a': x**2, \"b\": [x_1, -1]}  # note\n",
    "naïve café Ångström straße İstanbul Việt Nam, nhiều người. Příliš žluťoučký kůň",
    "Привет, МИР! Γειά σου. שלום עולם. مرحبا بالعالم. नमस्ते दुनिया। สวัสดีครับ",
    "你好，世界。日本語のテキスト、カタカナ。\u3000안녕하세요 세계",
    "🙂👩\u200d👧🇩🇪 ❤\ufe0f “quoted” — it’s…\u00a0no\u2009break\u200b \u2581low",
    "\u2581start",
]


def _chat(*contents: str, system: str | None = None) -> Chat:
    turns = [{"role": ("user", "assistant")[at % 2], "content": content} for at, content in enumerate(contents)]
    return turns if system is None else [{"role": "system", "content": system}, *turns]


CHATS = {
    "one turn": _chat("When is the next ferry?"),
    "a system message": _chat("When is the next ferry?", system="Be brief."),
    "several turns": _chat("Hello", "Hi! How can I help?", "When's the ferry?", 'At "7:45".', "Thanks"),
    "several turns after a system message": _chat("Hello", "Hi!", "谢谢 {{ x }} \\n 🙂", system="Be brief.\nBe kind."),
    "white space around messages": _chat(
        " Hello \n", "\n\nHi!\r\n\r\nYes. ", "\u3000 And?\u00a0", system=" Be brief. "
    ),
    "a reply that thinks first": _chat("2 + 2?", "<think>\nEasy.\n</think>\n\n4", "And 3 + 3?"),
}
