"""Writes a tiny random model in each family's published layout: python transformers_families.py FOLDER

FOLDER/texts.json holds the texts. Beside each model goes NAME.json, with what Transformers computes from its folder.
With a second argument, "describe", it only writes that for the models that FOLDER already holds.
"""

import io
import json
import shutil
import sys
from pathlib import Path

import sentencepiece
import tokenizers
import torch
import transformers
from huggingface_hub import snapshot_download
from sentencepiece.sentencepiece_model_pb2 import ModelProto
from tokenizers import decoders, normalizers, pre_tokenizers, processors

root = Path(sys.argv[1])
texts = json.loads((root / "texts.json").read_text())
torch.manual_seed(0)
torch.set_grad_enabled(False)
transformers.logging.set_verbosity_error()
SENTINELS = [f"<extra_id_{number}>" for number in range(100)]
T5_TOKENS = {"eos_token": "</s>", "unk_token": "<unk>", "pad_token": "<pad>"}


def write(name, rows, files, kind="t5", tied=False, **settings):
    sizes = {"d_model": 16, "d_ff": 24, "d_kv": 8, "num_heads": 2, "num_layers": 2, "decoder_start_token_id": 0}
    settings = sizes | {"feed_forward_proj": "relu" if tied else "gated-gelu", "tie_word_embeddings": tied} | settings
    model = transformers.AutoModelForSeq2SeqLM.from_config(
        transformers.AutoConfig.for_model(kind, vocab_size=rows, **settings)
    )
    if not tied:
        model.lm_head.weight = torch.nn.Parameter(torch.randn(rows, 16) / 4)
    for parameter_name, parameter in model.named_parameters():
        if "relative_attention_bias" in parameter_name:
            parameter.normal_()
    (root / name).mkdir()
    torch.save(model.state_dict(), root / name / "pytorch_model.bin")
    files = files | {"config.json": {"model_type": kind, "vocab_size": rows, "is_encoder_decoder": True} | settings}
    for file_name, contents in files.items():
        data = json.dumps(contents) if isinstance(contents, dict) else contents
        (root / name / file_name).write_bytes(data.encode() if isinstance(data, str) else data)
    return root / name


def pieces(sentinels=False, **settings):
    """A SentencePiece model and its size. mT5's sentinels are pieces, with the word-start mark."""
    file = io.BytesIO()
    settings = {"pad_id": 0, "eos_id": 1, "unk_id": 2, "bos_id": -1, "hard_vocab_limit": False} | settings
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(texts["training"]), model_writer=file, vocab_size=2500, minloglevel=2, **settings
    )
    proto = ModelProto.FromString(file.getvalue())
    for name in reversed(SENTINELS if sentinels else []):
        proto.pieces.add(piece=f"▁{name}", score=0, type=ModelProto.SentencePiece.USER_DEFINED)
    return proto.SerializeToString(), len(proto.pieces)


def added_token(content, **flags):
    plain = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": True}
    return {"content": content, "__type": "AddedToken"} | plain | flags


def google():
    for name, repository in (("flan-t5", "google/flan-t5-small"), ("t5", "google-t5/t5-small")):
        published = Path(snapshot_download(repository, allow_patterns=["*token*.json", "spiece.model"]))
        paths = [*published.glob("*token*.json"), published / "spiece.model"]
        write(name, 32128, {path.name: path.read_bytes() for path in paths}, tied=name == "t5")
    tokenizer = transformers.AutoTokenizer.from_pretrained(root / "flan-t5")
    tokenizer.add_tokens(["{", "}", "<mark>", "New York", *(chr(0x4E00 + number) for number in range(2000))])
    tokenizer.add_special_tokens({"extra_special_tokens": ["<hl>"]}, replace_extra_special_tokens=False)
    tokenizer.save_pretrained(write("added-tokens", len(tokenizer), {}))

    data, size = pieces(sentinels=True, byte_fallback=True)
    config = {"tokenizer_config.json": T5_TOKENS | {"extra_ids": 0}, "special_tokens_map.json": T5_TOKENS}
    write("mt5", size + 12, config | {"spiece.model": data}, "mt5", tokenizer_class="T5Tokenizer")
    added = {"added_tokens.json": {name: size + number for number, name in enumerate(SENTINELS)}}
    listed = T5_TOKENS | {"extra_ids": 0, "additional_special_tokens": SENTINELS, "tokenizer_class": "T5Tokenizer"}
    write("randeng", size + 100, added | {"spiece.model": data, "tokenizer_config.json": listed}, "mt5")

    data, size = pieces(bos_id=2, unk_id=3, byte_fallback=True, user_defined_symbols=SENTINELS)
    config = T5_TOKENS | {"bos_token": "<s>", "tokenizer_class": "T5Tokenizer", "add_eos_token": True}
    files = {"spiece.model": data, "tokenizer.model": data}  # Transformers reads only the second name here
    folder = write("umt5-spiece", size + 84, files | {"tokenizer_config.json": config}, "umt5")
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    tokenizer.add_special_tokens({"extra_special_tokens": SENTINELS})
    files = {"tokenizer.json": tokenizer.backend_tokenizer.to_str(), "tokenizer_config.json": config}
    write("umt5", size + 84, files | {"spiece.model": data}, "umt5")

    config = {role: added_token(token) for role, token in T5_TOKENS.items()} | {"tokenizer_class": "ByT5Tokenizer"}
    config |= {"extra_ids": 125, "additional_special_tokens": [f"<extra_id_{number}>" for number in range(125)]}
    write("byt5", 384, {"tokenizer_config.json": config}, num_layers=3, num_decoder_layers=1)

    data, size = pieces(unk_id=0, bos_id=1, eos_id=2, pad_id=-1, user_defined_symbols=["<2en>", "<2zh>"])
    config = {"eos_token": "</s>", "unk_token": "<unk>", "pad_token": "<s>", "extra_ids": 0}
    files = {"spiece.model": data, "tokenizer_config.json": config | {"tokenizer_class": "T5Tokenizer"}}
    write("madlad", size, files, pad_token_id=1, eos_token_id=2)


def chinese():
    data, size = pieces()
    write("mengzi", size + 128, {"spiece.model": data})
    config = T5_TOKENS | {"extra_ids": 100, "additional_special_tokens": SENTINELS, "tokenizer_class": "T5Tokenizer"}
    write("promptclue", size + 128, {"spiece.model": data, "tokenizer_config.json": config})
    shutil.copytree(root / "promptclue", root / "chatyuan")
    (root / "chatyuan/generation_config.json").write_text(json.dumps({"decoder_start_token_id": 0, "num_beams": 2}))

    words = tokenizers.BertWordPieceTokenizer()
    words.train_from_iterator(texts["training"], 2500, limit_alphabet=1500, special_tokens=[], show_progress=False)
    vocab = ["[PAD]", *(f"[unused{number}]" for number in range(1, 100)), "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
    vocab += sorted(words.get_vocab())
    files = {"vocab.txt": "\n".join([*vocab, *(f"extra{number}" for number in range(100))]) + "\n"}
    files["tokenizer_config.json"] = {"do_lower_case": True, "tokenize_chinese_chars": True}
    ids = {"tokenizer_class": "BertTokenizer", "eos_token_id": 102}
    write("uer", len(vocab) + 100, files, tied=True, decoder_start_token_id=101, **ids)
    files = {"vocab.txt": "\n".join(vocab), "special_tokens_map.json": {"additional_special_tokens": SENTINELS}}
    files["added_tokens.json"] = {name: len(vocab) + number for number, name in enumerate(SENTINELS)}
    write("randeng-char", len(vocab) + 100, files, **ids)


def others():
    code = tokenizers.ByteLevelBPETokenizer()
    specials = ["<pad>", "<s>", "</s>", "<unk>", "<mask>"]
    code.train_from_iterator(texts["training"], 1500, special_tokens=specials, show_progress=False)
    model = json.loads(code.to_str())["model"]
    vocab = {token: number for number, token in enumerate([*model["vocab"], *reversed(SENTINELS)])}
    merges = "#version: 0.2\n" + "".join(f"{left} {right}\n" for left, right in model["merges"])
    config = {"tokenizer_class": "RobertaTokenizer", "mask_token": added_token("<mask>", lstrip=True)}
    files = {"vocab.json": vocab, "merges.txt": merges, "tokenizer_config.json": config}
    files["special_tokens_map.json"] = {"additional_special_tokens": SENTINELS}
    write("codet5", len(vocab), files, tied=True, bos_token_id=1, eos_token_id=2)

    kinds = {
        "lower-case": (tokenizers.models.Unigram(), tokenizers.trainers.UnigramTrainer, {"unk_token": "<unk>"}),
        "bpe": (tokenizers.models.BPE(unk_token="<unk>"), tokenizers.trainers.BpeTrainer, {}),
    }
    for name, (model, trainer, settings) in kinds.items():
        built = tokenizers.Tokenizer(model)
        built.normalizer = normalizers.Sequence([normalizers.NFKC(), normalizers.Lowercase()])
        built.pre_tokenizer, built.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
        settings |= {"vocab_size": 2500, "special_tokens": ["<pad>", "</s>", "<unk>"], "show_progress": False}
        built.train_from_iterator(texts["training"], trainer(**settings))
        built.post_processor = processors.TemplateProcessing("$A </s>", None, [("</s>", 1)])
        built.enable_truncation(20)  # a setting of whoever used it last
        folder = write(name, built.get_vocab_size(), {})
        transformers.PreTrainedTokenizerFast(tokenizer_object=built, **T5_TOKENS).save_pretrained(folder)


def describe(folder):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(folder)
    ids = tokenizer(texts["compared"]).input_ids
    result = {"ids": ids, "texts": tokenizer.batch_decode(ids, skip_special_tokens=True)}
    if (folder / "pegasus_words.py").exists():
        exact = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=True)
        result["exact_ids"] = exact(texts["compared"]).input_ids
        result["exact_texts"] = exact.batch_decode(result["exact_ids"], skip_special_tokens=True)
    batch = tokenizer(texts["sources"], padding=True, return_tensors="pt", return_token_type_ids=False)
    barred = [
        number for token, number in tokenizer.get_vocab().items() if "extra" in token and token[-1] in "0123456789>"
    ]
    barred += range(len(tokenizer), model.config.vocab_size)
    options = {} if model.generation_config.suppress_tokens else {"suppress_tokens": barred or None}
    outputs = model.generate(**batch, max_new_tokens=6, **options)
    result |= {"source": batch.input_ids.tolist(), "outputs": outputs.tolist()}
    result["logits"] = model(**batch, decoder_input_ids=outputs).logits[:, :, :300].tolist()
    (root / f"{folder.name}.json").write_text(json.dumps(result))


if sys.argv[2:] != ["describe"]:
    google()
    chinese()
    others()
for folder in sorted(path for path in root.iterdir() if path.is_dir()):
    describe(folder)
