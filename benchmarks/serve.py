"""The server on loopback: many clients beside `generate`, one client beside CTranslate2, and a long mix of requests."""

import argparse
import http.client
import json
import os
import random
import re
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from typing import Any

from benchmarks.generate import add_flags, job_of, same, spread, texts_of
from benchmarks.generate_contender import Contender
from benchmarks.harness import installed, print_table


@contextmanager
def serving(flags: argparse.Namespace) -> Iterator[str]:
    """Yields the address of a server of its own."""
    arguments = ["--model", flags.model, "--port", 0, "--backend", flags.backend, "--precision", flags.precision]
    arguments += ["--max-source-length", flags.max_source_length, "--max-length", flags.max_length, "--no-restore"]
    environment = {name: value for name, value in os.environ.items() if name != "T5_FINETUNE_API_KEY"}
    command = [sys.executable, "-m", "t5_finetune", "serve", *map(str, arguments)]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=environment) as process:
        try:
            said = ""
            for line in process.stderr or ():
                if found := re.match(r"Ready.* http://(\S+)/v1", line):
                    threading.Thread(target=sys.stderr.writelines, args=[process.stderr], daemon=True).start()
                    yield found[1]
                    return
                said += line
            raise SystemExit(said)
        finally:
            process.terminate()
            process.wait()


def call(address: str, path: str, body: dict[str, Any] | None = None) -> str:
    with closing(http.client.HTTPConnection(address)) as connection:
        connection.request("POST" if body else "GET", path, json.dumps(body) if body else None)
        response = connection.getresponse()
        text = response.read().decode()
    if response.status != 200:
        raise SystemExit(text)
    return text


def by_clients(address: str, bodies: Sequence[dict[str, Any]], clients: int) -> tuple[float, list[str]]:
    """The seconds taken, and the outputs. Each client sends its next request when it has its last answer."""
    start = time.perf_counter()
    with ThreadPoolExecutor(clients) as pool:
        answers = list(pool.map(lambda body: call(address, "/v1/completions", body), bodies))
    return time.perf_counter() - start, [json.loads(answer)["choices"][0]["text"] for answer in answers]


def many_clients(address: str, offline: Contender, texts: list[str], flags: argparse.Namespace) -> list[list[str]]:
    bodies = [{"prompt": text} for text in texts]
    offline.run(texts)
    rounds = [(offline.run(texts), by_clients(address, bodies, flags.clients)) for _ in range(flags.rounds)]
    return [
        ["generate, texts/s", spread([len(texts) / alone[0] for alone, _ in rounds])],
        [f"{flags.clients} clients, texts/s", spread([len(texts) / served[0] for _, served in rounds])],
        ["Their share of generate's rate", spread([alone[0] / served[0] for alone, served in rounds], 2)],
        ["Same outputs", same(*(outputs for _, outputs in rounds[-1]))],
    ]


def one_client(address: str, peer: Contender, texts: list[str], rounds: int) -> list[list[str]]:
    peer.run(texts[:1])
    theirs, ours = [], []
    for _ in range(rounds):
        theirs.append(1000 * statistics.median(peer.run([text])[0] for text in texts))
        ours.append(1000 * statistics.median(by_clients(address, [{"prompt": text}], 1)[0] for text in texts))
    return [["One client's median wait, ms", spread(ours, 0)], ["CTranslate2's for one text, ms", spread(theirs, 0)]]


def mixed_requests(address: str, texts: list[str], count: int) -> list[list[str]]:
    """In five parts, each with another number of clients."""
    draw, gauges = random.Random(0), [call(address, "/metrics")]

    def body() -> dict[str, Any]:
        prompt = draw.choice(texts)[: int(2 ** draw.uniform(4, 12))]
        settings = {"temperature": draw.choice([0, draw.uniform(0.1, 1.5)]), "top_p": draw.uniform(0.5, 1)}
        return {"prompt": prompt, "max_tokens": int(2 ** draw.uniform(0, 7)), "top_k": draw.randint(1, 64)} | settings

    for clients in (64, 8, 32, 16, 64):
        by_clients(address, [body() for _ in range(count // 5)], clients)
        gauges.append(call(address, "/metrics"))

    def series(name: str, unit: float) -> str:
        return ", ".join(f"{float(re.findall(rf'(?m)^{name} (.+)$', text)[0]) / unit:.0f}" for text in gauges)

    return [
        [f"Compiled shapes, every {count // 5} mixed requests", series("t5_compiled_shapes", 1)],
        ["Resident MB at those times", series("process_resident_memory_bytes", 1e6)],
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help="a file of texts, or a pair file")
    add_flags(parser)
    parser.add_argument("--backend", default="tensorflow")
    parser.add_argument("--precision", default="auto")
    parser.add_argument("--clients", type=int, default=16)
    parser.add_argument("--single-texts", type=int, default=15, help="texts for one client")
    parser.add_argument("--mixed-requests", type=int, default=1000)
    flags = parser.parse_args()
    texts = texts_of(flags.data, flags)
    with tempfile.TemporaryDirectory() as scratch, serving(flags) as address:
        with Contender(job_of(f"{flags.backend}:{flags.precision}", flags, scratch)) as offline:
            rows = many_clients(address, offline, texts, flags)
        if installed("ctranslate2") and flags.single_texts:
            with Contender(job_of("ctranslate2:int8", flags, scratch)) as peer:
                rows += one_client(address, peer, texts[: flags.single_texts], flags.rounds)
        print_table(["", f"Load average {os.getloadavg()[0]:.1f}"], rows)
        if flags.mixed_requests:
            print_table(["", ""], mixed_requests(address, texts, flags.mixed_requests))


if __name__ == "__main__":
    main()
