"""A whole job, from the command line to the saved model, beside Transformers' Seq2SeqTrainer.

Both start, tokenize, train one epoch, take the validation loss, generate for validation, and save the model and the
optimizer. Our compile cache starts empty.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.harness import installed, median_and_range, peers_precision, print_table
from benchmarks.train_contender import with_lora
from t5_finetune import load_pairs
from t5_finetune.files import json_lines


def transformers_job(model_name: str, folder: Path, precision: str, lora_rank: int | None) -> None:
    import torch
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(model_name)
    transformers.set_seed(0)
    model = with_lora(transformers.AutoModelForSeq2SeqLM.from_pretrained(model_name), lora_rank, precision)
    train, valid = (
        [
            {
                **tokenizer(source, truncation=True, max_length=256),
                "labels": tokenizer(target, truncation=True, max_length=32).input_ids,
            }
            for source, target in load_pairs(folder / name)
        ]
        for name in ("train.jsonl", "valid.jsonl")
    )
    arguments = transformers.Seq2SeqTrainingArguments(
        output_dir=str(folder / "transformers"),
        num_train_epochs=1,
        per_device_train_batch_size=16,
        per_device_eval_batch_size=32,
        learning_rate=1e-3 if lora_rank else 3e-4,
        lr_scheduler_type="constant",
        train_sampling_strategy="group_by_length",
        bf16=precision == "bfloat16",
        use_cpu=not torch.cuda.is_available(),  # without this, bf16 is refused there
        eval_strategy="epoch",
        save_strategy="epoch",
        predict_with_generate=True,
        generation_max_length=33,
        report_to="none",
    )
    if precision == "bfloat16":  # the trainer would generate outside its autocast
        model.generate = torch.autocast("cuda" if torch.cuda.is_available() else "cpu", torch.bfloat16)(model.generate)
    collator = transformers.DataCollatorForSeq2Seq(tokenizer, model)
    # Without a function for the metrics, the trainer would not generate.
    trainer = transformers.Seq2SeqTrainer(model, arguments, collator, train, valid, compute_metrics=lambda outputs: {})
    trainer.train()
    loss = next(line["eval_loss"] for line in trainer.state.log_history if "eval_loss" in line)
    (folder / "transformers/metrics.jsonl").write_text(json_lines([{"valid_loss": loss}]))


def _timed_job(name: str, train: list, valid: list, shared_flags: list[str]) -> tuple[float, float]:
    """Its seconds, and its validation loss."""
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        for role, pairs in (("train", train), ("valid", valid)):
            rows = json_lines({"source": source, "target": target} for source, target in pairs)
            (folder / f"{role}.jsonl").write_text(rows, encoding="utf-8")
        if name == "transformers":
            command = ["benchmarks.job", scratch, "--as-transformers"]
        else:  # on the same vocabulary, so that the losses are of the same tokens
            recipe = "--epochs 1 --batch-size 16 --max-source-length 256 --max-target-length 32 --no-add-characters"
            command = ["t5_finetune", "finetune", *recipe.split(), "--backend", name, "--output", str(folder / name)]
            command += ["--train", str(folder / "train.jsonl"), "--valid", str(folder / "valid.jsonl")]
        environment, start = os.environ | {"T5_FINETUNE_CACHE": str(folder / "cache")}, time.perf_counter()
        done = subprocess.run(
            [sys.executable, "-m", *command, *shared_flags], env=environment, capture_output=True, text=True
        )
        seconds = time.perf_counter() - start
        if done.returncode:
            raise SystemExit(f"{name} failed:\n{done.stderr[-1500:]}")
        return seconds, json.loads((folder / name / "metrics.jsonl").read_text().splitlines()[-1])["valid_loss"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a pair file; a tenth of the rows that are used validate")
    parser.add_argument("--columns", nargs=2, default=[], metavar=("SOURCE", "TARGET"))
    parser.add_argument("--rows", type=int, default=10_000)
    parser.add_argument("--model", default="google/flan-t5-small")
    parser.add_argument("--precision", choices=["auto", "float32", "bfloat16"], default="auto")
    parser.add_argument("--valid", type=Path, help="a pair file to validate on, in place of that tenth")
    parser.add_argument("--lora-rank", type=int, help="train LoRA on every projection; Transformers then uses PEFT")
    parser.add_argument("--rounds", type=int, default=3, help="in each, the contenders run one after another")
    parser.add_argument("--contenders", nargs="+", default=["transformers", "tensorflow", "jax"])
    parser.add_argument("--as-transformers", action="store_true", help=argparse.SUPPRESS)
    flags = parser.parse_args()
    if flags.as_transformers:
        return transformers_job(flags.model, flags.data, peers_precision(flags.precision), flags.lora_rank)
    train = load_pairs(flags.data, *flags.columns)[: flags.rows]
    if flags.valid:
        valid = load_pairs(flags.valid, *flags.columns)
    else:
        valid, train = train[: len(train) // 10], train[len(train) // 10 :]
    shared = ["--model", flags.model, "--precision", flags.precision]
    shared += ["--lora-rank", str(flags.lora_rank)] if flags.lora_rank else []
    results: dict[str, list[tuple[float, float]]] = {}
    for name in list(filter(installed, flags.contenders)) * flags.rounds:
        results.setdefault(name, []).append(_timed_job(name, train, valid, shared))
    rows = []
    for name, rounds in results.items():
        seconds, losses = zip(*rounds, strict=True)
        rows.append([name, median_and_range(seconds, 0), f"{losses[0]:.3f}"])
    print_table([f"{len(train):,} pairs", "Seconds", "Validation loss"], rows)


if __name__ == "__main__":
    main()
