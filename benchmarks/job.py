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

from benchmarks.harness import installed, print_table
from t5_finetune import load_pairs
from t5_finetune.files import json_lines


def transformers_job(model_name: str, folder: Path, precision: str) -> None:
    import torch
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(model_name)
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(model_name)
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
        learning_rate=3e-4,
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
    collator = transformers.DataCollatorForSeq2Seq(tokenizer, model)
    # Without a function for the metrics, the trainer would not generate.
    trainer = transformers.Seq2SeqTrainer(model, arguments, collator, train, valid, compute_metrics=lambda outputs: {})
    trainer.train()
    loss = next(line["eval_loss"] for line in trainer.state.log_history if "eval_loss" in line)
    (folder / "transformers/metrics.jsonl").write_text(json_lines([{"valid_loss": loss}]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a pair file; a tenth of the rows that are used validate")
    parser.add_argument("--columns", nargs=2, default=[], metavar=("SOURCE", "TARGET"))
    parser.add_argument("--rows", type=int, default=10_000)
    parser.add_argument("--model", default="google/flan-t5-small")
    parser.add_argument("--precision", choices=["float32", "bfloat16"], default="float32")
    parser.add_argument("--contenders", nargs="+", default=["transformers", "tensorflow", "jax"])
    parser.add_argument("--as-transformers", action="store_true", help=argparse.SUPPRESS)
    flags = parser.parse_args()
    if flags.as_transformers:
        return transformers_job(flags.model, flags.data, flags.precision)
    records = [{"source": a, "target": b} for a, b in load_pairs(flags.data, *flags.columns)[: flags.rows]]
    rows = []
    with tempfile.TemporaryDirectory() as scratch:
        folder, held = Path(scratch), len(records) // 10
        (folder / "train.jsonl").write_text(json_lines(records[held:]), encoding="utf-8")
        (folder / "valid.jsonl").write_text(json_lines(records[:held]), encoding="utf-8")
        ours = "t5_finetune finetune --epochs 1 --batch-size 16 --max-source-length 256 --max-target-length 32"
        for name in filter(installed, flags.contenders):
            command = [*ours.split(), "--backend", name, "--output", str(folder / name)]
            command += ["--train", str(folder / "train.jsonl"), "--valid", str(folder / "valid.jsonl")]
            command = ["benchmarks.job", scratch, "--as-transformers"] if name == "transformers" else command
            start = time.perf_counter()
            done = subprocess.run(
                [sys.executable, "-m", *command, "--model", flags.model, "--precision", flags.precision],
                env=os.environ | {"T5_FINETUNE_CACHE": str(folder / "cache")},
                capture_output=True,
                text=True,
            )
            seconds = time.perf_counter() - start
            if done.returncode:
                raise SystemExit(f"{name} failed:\n{done.stderr[-1500:]}")
            last = json.loads((folder / name / "metrics.jsonl").read_text().splitlines()[-1])
            rows.append([name, f"{seconds:.0f}", f"{last['valid_loss']:.3f}"])
    print_table([f"{len(records) - held:,} pairs", "Seconds", "Validation loss"], rows)


if __name__ == "__main__":
    main()
