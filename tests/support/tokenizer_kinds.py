"""Small tokenisers built as the main families' are, trained on text that is hard to cut."""

import json
import random

from tokenizers import (
    AddedToken,
    Regex,
    Tokenizer,
    decoders,
    models,
    normalizers,
    pre_tokenizers,
    processors,
    trainers,
)

from tests.support.word_model import save_weightless_model

SPECIAL = ["<unk>", "<s>", "</s>", "<|turn|>"]
_TEMPLATE = "{% for m in messages %}<|turn|>{{ m.role }}\n{{ m.content }}</s>\n{% endfor %}<|turn|>"
_FRAGMENTS = [
    *["the", "of", "a", "I", "River", "sun", "don't", "'s", "'", "x1", "12345", "7", "_"],
    *["да", "λόγος", "שלום", "日本", "語", "ひらがな", "한국", "é", "e\u0301", "\u0301", "ﬁ", "🦩"],
    *[" "] * 14,
    *["  ", "\n", "\n", "\n\n", "\r\n", "\t", "\u00a0", "▁", "\uff0c", "。", ".", ",", "?!"],
    *[*SPECIAL, "<|", "turn|>", "<mask>", "<0x41>"],
]
_CL100K = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


def hard_text(rng, fragments):
    return "".join(rng.choices(_FRAGMENTS, k=fragments))


def _trained(tokenizer, alphabet=(), **options):
    trainer = trainers.BpeTrainer(
        vocab_size=900, special_tokens=SPECIAL, initial_alphabet=list(alphabet), show_progress=False
    )
    rng = random.Random(0)
    texts = [hard_text(rng, 50).replace("<0x", "") for _ in range(200)]
    tokenizer.train_from_iterator(texts, trainer)
    model = json.loads(tokenizer.to_str())["model"]
    vocabulary = model["vocab"]
    if options.get("byte_fallback"):
        vocabulary |= {f"<0x{byte:02X}>": len(vocabulary) + byte for byte in range(256)}
    tokenizer.model = models.BPE(vocabulary, list(map(tuple, model["merges"])), **options)
    return tokenizer


def _byte_level(pattern=None, normalizer=None, *, prefix_space=False, **options):
    tokenizer = Tokenizer(models.BPE())
    steps = [pre_tokenizers.Split(Regex(pattern), "isolated")] if pattern else []
    steps.append(pre_tokenizers.ByteLevel(add_prefix_space=prefix_space, use_regex=not pattern))
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(steps)
    tokenizer.normalizer = normalizer
    tokenizer.decoder = decoders.ByteLevel()
    return _trained(tokenizer, pre_tokenizers.ByteLevel.alphabet(), **options)


def _sentencepiece(*, legacy=False, within_words=True):
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(split=within_words)
    _trained(tokenizer, byte_fallback=True, unk_token="<unk>", fuse_unk=True)
    if legacy:
        steps = [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
        tokenizer.normalizer, tokenizer.pre_tokenizer = normalizers.Sequence(steps), None
    else:
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)])
    return tokenizer


def _with(tokenizer, *added, normalizer=None):
    tokenizer.add_tokens(list(added))
    tokenizer.normalizer = normalizer or tokenizer.normalizer
    return tokenizer


_GREEDY = AddedToken("<mask>", lstrip=True, rstrip=True)
# Each can be cut before a space.
SEAMED = {
    "gpt2": lambda: _with(_byte_level(prefix_space=True), _GREEDY, "  "),
    "llama3": lambda: _byte_level(_CL100K, ignore_merges=True),
    "qwen": lambda: _byte_level(_CL100K.replace("{1,3}", ""), normalizers.NFC()),
    "folding": lambda: _byte_level(
        _CL100K, normalizers.Sequence([normalizers.NFKC(), normalizers.Lowercase()])
    ),
    "llama2": lambda: _with(_sentencepiece(legacy=True), AddedToken("<mask>", normalized=True)),
    "mistral": lambda: _with(_sentencepiece(), _GREEDY),
}
# Each would give other ids if it were.
SEAMLESS = {
    "phrases": lambda: _byte_level(r"[\p{L} ]+|[^\p{L} ]+"),
    "pieces across words": lambda: _sentencepiece(within_words=False),
    "added phrase": lambda: _with(_byte_level(), "the "),
    "added word that strips": lambda: _with(_byte_level(), AddedToken("sun", rstrip=True)),
    "looks behind": lambda: _byte_level(r"(?<=the) |" + _CL100K),
    "rewrites": lambda: _with(_byte_level(), normalizer=normalizers.Replace("e ", "E")),
}


def save_tokenizer_kind(folder, kind):
    tokenizer = (SEAMED | SEAMLESS)[kind]()
    tokenizer.post_processor = processors.TemplateProcessing(
        single="<s> $A </s>", special_tokens=[("<s>", 1), ("</s>", 2)]
    )
    save_weightless_model(folder, vocab_size=tokenizer.get_vocab_size())
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"chat_template": _TEMPLATE}))
    return folder
