"""Tokenizers of every kind, small enough to read."""

import json

from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers, processors

SPECIAL = ["<unk>", "<s>", "</s>", "<|turn|>"]
WORDS = ["▁the", "▁red", "▁fox", "▁ran", "▁", "es", "▁▁", "\ufffd"]
TEMPLATE = (
    "{{ bos_token }}{% for tool in tools or [] %}tool {{ tool.name }};{% endfor %}"
    "{% for m in messages %}{{ m.role }}: {{ m.content | trim }}"
    "{% for call in m.tool_calls or [] %}call {{ call.function.name }}{% endfor %}<|turn|>"
    "{% endfor %}{% if add_generation_prompt %}assistant:{% endif %}"
    "{% if enable_thinking is false %}!{% endif %}"
)
SETTINGS = {"bos_token": "<s>", "eos_token": "</s>", "chat_template": TEMPLATE}


def sentencepiece(decoder="strip"):
    """Spaces belong to pieces, and other text falls back to bytes, as in Llama 2 and Gemma."""
    pieces = [*SPECIAL, *(f"<0x{byte:02X}>" for byte in range(256)), *WORDS]
    scores = [(piece, -1.0 if piece in WORDS else -20.0) for piece in pieces]
    tokenizer = Tokenizer(models.Unigram(scores, unk_id=0, byte_fallback=True))
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence(
        {
            "strip": [*steps, decoders.Strip(" ", 1, 0)],
            "keep": steps,
            "metaspace": [decoders.Metaspace(prepend_scheme="first"), decoders.ByteFallback()],
        }[decoder]
    )
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    return _with_added_tokens(tokenizer)


def byte_level():
    """As in Llama 3 and Qwen, with tokens that end or begin inside a character."""
    split = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    ((letters, _),) = split.pre_tokenize_str(" 雪山 a")
    merged = [letters[:3], letters[3:5], letters[5:8], letters[1:4], letters[7:]]
    pieces = [*SPECIAL, *sorted(pre_tokenizers.ByteLevel.alphabet()), *merged]
    tokenizer = Tokenizer(models.BPE({piece: i for i, piece in enumerate(pieces)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = split, decoders.ByteLevel()
    return _with_added_tokens(tokenizer)


def _with_added_tokens(tokenizer):
    tokenizer.add_special_tokens(SPECIAL)
    tokenizer.add_tokens([AddedToken("<|tool|>", normalized=False)])
    return tokenizer


def save(folder, tokenizer, **settings):
    folder.mkdir(exist_ok=True)
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder
