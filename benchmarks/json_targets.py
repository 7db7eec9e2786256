"""Whether a model whose vocabulary lacks braces and line breaks learns to write JSON."""

import argparse
import json
import random
import tempfile

from benchmarks.harness import print_table
from t5_finetune import finetune


def bookings(count: int) -> list[tuple[str, str]]:
    """Model-written requests, made of the parts below, each with its record as JSON."""
    draw = random.Random(0)
    names = ["Núñez", "Okafor", "Lindqvist", "Tanaka", "Moreau", "Peña", "Kowalski", "Haddad", "Brown", "Ferrari"]
    towns = ["Oslo", "Lima", "Porto", "Leeds", "Kyoto", "Cairo", "Turin", "Quebec", "Perth", "Bergen", "Austin"]
    days = ["Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday"]
    requests = [
        "Book a table for {people} in {town} on {day}, under the name {name}.",
        "{name} needs {people} seats this {day}, somewhere in {town}.",
        "On {day} we will be {people} people in {town}. The name is {name}.",
        "Is there room in {town} for a party of {people}? It is for {name}, on {day}.",
    ]
    pairs: dict[str, str] = {}
    while len(pairs) < count:
        values: dict[str, object] = {"name": draw.choice(names), "people": draw.randint(2, 12)}
        place = {"town": draw.choice(towns), "day": draw.choice(days)}
        pairs[draw.choice(requests).format(**values, **place)] = json.dumps(
            values | {"visit": place}, ensure_ascii=False, indent=1
        )
    return list(pairs.items())


def parses(prediction: str, references: list[str]) -> float:
    try:
        return float(isinstance(json.loads(prediction), dict))
    except ValueError:
        return 0.0


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="google/flan-t5-small")
    parser.add_argument("--pairs", type=int, default=300, help="to train on; a fifth as many more are held out")
    parser.add_argument("--epochs", type=int, default=5)
    parser.add_argument("--backend", default="jax")
    options = parser.parse_args()
    pairs = bookings(options.pairs + options.pairs // 5)
    train, valid = pairs[: options.pairs], pairs[options.pairs :]
    settings = {"model": options.model, "epochs": options.epochs, "backend": options.backend, "batch_size": 16}
    with tempfile.TemporaryDirectory() as folder:
        run = finetune(train=train, valid=valid, scorer=parses, best_by="exact", output=folder, **settings)
    row = [str(len(valid)), f"{run.scores['custom']:.1%}", f"{run.scores['exact']:.1f}%"]
    print_table(["Held-out rows", "Parse", "Exactly right"], [row])


if __name__ == "__main__":
    main()
