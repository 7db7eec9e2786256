"""Start-up and throughput as users meet them: through the commands."""

import argparse
import json
import shutil
import tempfile
from pathlib import Path

from benchmarks.harness import installed, print_table, watch
from t5_finetune import load_pairs, load_tokenizer
from t5_finetune.files import json_lines
from t5_finetune.model.config import ModelConfig
from t5_finetune.weights import native
from t5_finetune.weights.checkpoint import Checkpoint, random_tensors


def _saved_model(size: str, data: Path, folder: Path) -> Path:
    tokenizer = load_tokenizer(data / "tokenizers/t5_pegasus_vocab.txt")
    config = ModelConfig.of_size(size, tokenizer.vocab_size)
    config = config.changed(start_id=tokenizer.start_id, end_id=tokenizer.end_id)
    folder.mkdir()
    native.write(Checkpoint(config, random_tensors(config, 0), tokenizer), folder)
    return folder


def _training(arguments: list, folder: Path) -> list[str]:
    first, peak = watch(arguments, folder)
    lines = [json.loads(line) for line in (folder / "metrics.jsonl").read_bytes().splitlines()]
    rates = [line["examples_per_second"] for line in lines if line.get("examples_per_second")]
    seconds = native.read_json(folder / "last/state.json")["seconds"]
    waited = seconds["input"] / sum(seconds[part] for part in ("compute", "input", "transfer"))
    shutil.rmtree(folder)
    return [first, peak, f"{len(rates) / sum(1 / rate for rate in rates):.1f}", f"{waited:.2%}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a folder with the public data (see docs/performance.md)")
    parser.add_argument("--size", default="base")
    parser.add_argument("--batch-size", type=int, default=32)
    parser.add_argument("--steps", type=int, default=4)
    parser.add_argument("--contenders", nargs="+", default=["tensorflow", "jax"])
    parser.add_argument("--commands", nargs="+", default=["finetune", "pretrain", "generate", "export"])
    parser.add_argument("--formats", nargs="+", default=["huggingface", "bert4keras", "saved-model"], help="of export")
    flags = parser.parse_args()
    rows = []
    with tempfile.TemporaryDirectory() as scratch:
        home, data = Path(scratch), flags.data
        valid = [{"source": source, "target": target} for source, target in load_pairs(data / "csl/dev.tsv")[:2]]
        (home / "valid.jsonl").write_text(json_lines(valid), encoding="utf-8")
        pairs = ["--train", data / "csl/train.tsv", "--valid", home / "valid.jsonl"]
        finetune = ["finetune", *pairs, "--max-source-length", 256, "--max-target-length", 32]
        pretrain = ["pretrain", "--corpus", data / "zhwiki/corpus.jsonl"]
        generate = ["generate", "--input", data / "csl/dev.tsv", "--min-length", 32, "--max-length", 32]
        model = _saved_model(flags.size, data, home / "model")
        for backend in filter(installed, flags.contenders):
            common = ["--model", model, "--backend", backend]
            training = [*common, "--batch-size", flags.batch_size, "--max-steps", flags.steps, "--log-every", 1]
            for label, command in (("finetune", finetune), ("finetune, cache warm", finetune), ("pretrain", pretrain)):
                if command[0] in flags.commands:
                    rows.append([backend, label, *_training([*command, *training], home / "run")])
            if "generate" in flags.commands:
                seconds, peak = watch([*generate, *common], home / f"{backend}.jsonl")
                texts = len((home / f"{backend}.jsonl").read_bytes().splitlines())
                rows.append([backend, "generate, with its start", "", peak, f"{texts / float(seconds):.1f}", ""])
        for kind in flags.formats if "export" in flags.commands else ():
            figures = watch(["export", "--format", kind, "--model", model], home / kind)
            rows.append(["", f"export to {kind}", *figures, "", ""])
    header = ["Engine", "Command", "First update, or the end, s", "Peak GB", "Examples/s", "Waiting for input"]
    print_table(header, rows)


if __name__ == "__main__":
    main()
