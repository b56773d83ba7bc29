"""A tokeniser with one word for each token, so that a reply's text gives back its token ids."""

import json

from tokenizers import Tokenizer, decoders, models, pre_tokenizers

VOCAB_SIZE = 512
EOS = 2
_WORDS = "a about after air book city day earth food good hand idea land man name open river sun"
_VOCABULARY = ["<unk>", "<s>", "</s>", "system:", "user:", "assistant:", *_WORDS.split()]
_VOCABULARY += [f"w{token}" for token in range(len(_VOCABULARY), VOCAB_SIZE)]
_TEMPLATE = "{% for m in messages %}{{ m.role }}: {{ m.content }} {% endfor %}assistant:"


def save_word_tokenizer(folder):
    vocabulary = {word: token for token, word in enumerate(_VOCABULARY)}
    tokenizer = Tokenizer(models.WordLevel(vocabulary, unk_token="<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"chat_template": _TEMPLATE}))
    return folder


def save_byte_tokenizer(folder, markers=()):
    """For grammars, which need a tokeniser that can spell any text."""
    pieces = ["<unk>", "<s>", "</s>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    tokenizer = Tokenizer(models.BPE({piece: at for at, piece in enumerate(pieces)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["</s>"])
    tokenizer.add_tokens(list(markers))
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder


def save_weightless_model(folder, **overrides):
    """All that the sim engine, or `weights: random`, needs."""
    folder.mkdir(parents=True, exist_ok=True)
    config = {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "vocab_size": VOCAB_SIZE,
        "max_position_embeddings": 4096,
        "eos_token_id": EOS,
        "hidden_size": 64,
        "intermediate_size": 128,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
    }
    (folder / "config.json").write_text(json.dumps(config | overrides))
    return save_word_tokenizer(folder)


def ids_of(text):
    return [_VOCABULARY.index(word) for word in text.split()]
