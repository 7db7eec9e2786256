"""Each server here listens on a free port of loopback, and is called only there."""

import http.client
import json
import os
import re
import signal
import socket
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from urllib.parse import urlsplit

import numpy as np
import pytest
from support import DEMO, command, placed, saved, small_checkpoint

from t5_finetune import UserError, load_pairs, serve
from t5_finetune.jobs.serve import KEY_VARIABLE, open_server
from t5_finetune.settings.data import Input
from t5_finetune.settings.decoding import Decoding
from t5_finetune.settings.jobs import Serve

openai = pytest.importorskip("openai")
pytest.importorskip("starlette")
pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")  # the client, of its completions

PAIRS = list(load_pairs(DEMO / "train.tsv"))
TEXTS = [source[: 10 + 7 * number] for number, (source, _) in enumerate(PAIRS[:12])]
QUEUE = 16


@pytest.fixture(scope="module")
def checkpoint(pieces):
    settings = Input(prefix="title: ", max_source_length=48)
    return replace(small_checkpoint(pieces), input=settings, decoding=Decoding(max_length=20))


@pytest.fixture(scope="module")
def folder(checkpoint, tmp_path_factory):
    return saved(checkpoint, tmp_path_factory.mktemp("runs") / "titles/best")


@contextmanager
def running(folder, **settings):
    server = open_server(Serve.parse({"model": folder, "port": 0, "gpus": "none", "precision": "float32"} | settings))
    thread = threading.Thread(target=server.run)
    thread.start()
    try:
        yield server
    finally:
        server.stop()
        thread.join()


@pytest.fixture(scope="module")
def server(folder):
    with running(folder, batch_size=4, max_queue=QUEUE, max_request_bytes=20_000) as server:
        yield server


@pytest.fixture(scope="module")
def model(checkpoint):
    return placed(checkpoint)


def client_of(url, key="none"):
    direct = openai.DefaultHttpxClient(trust_env=False)
    return openai.OpenAI(base_url=f"{url}/v1", api_key=key, max_retries=0, timeout=120, http_client=direct)


@pytest.fixture(scope="module")
def complete(server):
    with client_of(server.url) as client:
        yield lambda prompt, **options: client.completions.create(model="any", prompt=prompt, **options)


def sent(url, body=None, path="/v1/completions", headers=None):
    connection = http.client.HTTPConnection(urlsplit(url).netloc, timeout=120)
    data = json.dumps(body) if isinstance(body, dict | list) else body
    connection.request("GET" if body is None else "POST", path, data, headers or {})
    return connection


def call(*arguments, **options):
    connection = sent(*arguments, **options)
    response = connection.getresponse()
    text = response.read().decode()
    connection.close()
    return response.status, text


def metric(server, name):
    found = re.search(rf"^{re.escape(name)} (\S+)$", call(server.url, path="/metrics")[1], re.MULTILINE)
    return float(found[1]) if found else 0


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


@contextmanager
def one_step_at_a_time(monkeypatch):
    """The worker takes a step for each release of the semaphore. The list gets the requests of each step."""
    from t5_finetune.decoding.scheduler import Scheduler

    step, allowed, steps = Scheduler.step, threading.Semaphore(0), []

    def step_when_allowed(scheduler):
        if scheduler.waiting or scheduler.running:
            allowed.acquire()
            steps.append([*scheduler.running, *scheduler.waiting])
        return step(scheduler)

    with monkeypatch.context() as patch:
        patch.setattr(Scheduler, "step", step_when_allowed)
        try:
            yield allowed, steps
        finally:
            allowed.release(10_000)


def test_concurrent_clients_get_what_generate_gives(server, complete, model):
    texts = [*TEXTS, TEXTS[-1] * 9, " "]
    with ThreadPoolExecutor(len(texts)) as pool:
        answers = list(pool.map(complete, texts))
    expected = model.generate(texts, sample=True, top_k=1)
    assert [answer.choices[0].text for answer in answers] == expected and len(set(expected)) > 3
    first = answers[0]
    assert first.model == "titles" and first.choices[0].finish_reason == "length"
    assert first.usage.completion_tokens == 20
    assert first.usage.prompt_tokens == len(model.tokenizer.encode("title: " + TEXTS[0]))
    assert not first.choices[0].prompt_truncated and answers[-2].choices[0].prompt_truncated
    assert [entry.id for entry in client_of(server.url).models.list()] == ["titles"]
    assert call(server.url, path="/health") == (200, '{"status":"ok"}')


def test_samples_follow_the_seed_and_several_prompts_keep_their_order(complete, model):
    options = {"n": 2, "temperature": 0.8, "top_p": 0.9, "max_tokens": 7}
    expected = model.generate(TEXTS[:3], seed=5, sample=True, outputs=2, temperature=0.8, top_p=0.9, max_length=7)
    choices = complete(TEXTS[:3], seed=5, **options).choices
    assert [(choice.index, choice.text) for choice in choices] == list(enumerate(sum(expected, [])))  # noqa: RUF017
    assert complete(TEXTS[:3], **options).choices != complete(TEXTS[:3], **options).choices


def test_a_stream_comes_in_pieces_that_add_up_to_the_answer(server, complete, monkeypatch):
    options = {"max_tokens": 60, "temperature": 1, "seed": 1}
    whole = complete(TEXTS[3], **options)
    with one_step_at_a_time(monkeypatch) as (allowed, _):
        stream = complete(TEXTS[3], stream=True, stream_options={"include_usage": True}, **options)
        allowed.release(4)
        first = next(stream)
        assert first.choices[0].text and first.choices[0].finish_reason is None
    *chunks, last = first, *stream
    assert "".join(chunk.choices[0].text for chunk in chunks) == whole.choices[0].text
    assert chunks[-1].choices[0].finish_reason == "length" and last.usage == whole.usage

    stop = whole.choices[0].text[20:26]
    expected = whole.choices[0].text.partition(stop)[0]
    (choice,) = complete(TEXTS[3], stop=stop, **options).choices
    assert (choice.text, choice.finish_reason) == (expected, "stop")
    assert "".join(part.choices[0].text for part in complete(TEXTS[3], stop=[stop], stream=True, **options)) == expected


def test_restoration_never_changes_what_has_been_streamed(words):
    from t5_finetune.serving.streaming import Settling, before_possible_stop

    source, title = "基于web模型，基于WEB网络的研究（Testing 2024）", "基于WEB网络的研究（Testing 2024）茶树，喜欢温暖"
    ids = words.ids(title)
    final = words.decode(ids, source)
    prefixes = [ids[:length] for length in range(len(ids) + 1)]
    assert not all(final.startswith(words.decode(prefix, source)) for prefix in prefixes)
    settled = list(map(Settling(words, source).settled, prefixes))
    assert all(map(final.startswith, settled)) and "WEB" in settled[-1]
    assert before_possible_stop("one, tw", ["two"]) == "one, "


@pytest.mark.parametrize(
    ("body", "words"),
    [
        (b"{not json", "JSON object"),
        (b"\xff\xfe", "JSON object"),
        (b"[" * 5000, "JSON object"),
        ([1], "JSON object"),
        (b'{"prompt": "\\ud800"}', "JSON object"),
        (b'{"prompt": "a", "temperature": NaN}', "temperature"),
        ({}, "prompt"),
        ({"prompt": [1, 2]}, "list of strings"),
        ({"prompt": []}, "empty"),
        ({"prompt": "a\0"}, "NUL"),
        ({"prompt": ["a"] * (QUEUE + 1)}, f"limit of {QUEUE}"),
        ({"prompt": "a", "max_tokens": 0}, "max_tokens"),
        ({"prompt": "a", "max_tokens": "9"}, "max_tokens"),
        ({"prompt": "a", "max_tokens": 10**30}, "limit of 256"),
        ({"prompt": "a", "min_tokens": 21}, "min_tokens"),
        ({"prompt": "a", "n": 2}, "temperature above 0"),
        ({"prompt": "a", "logprobs": 0}, "not supported"),
        ({"prompt": "a", "beams": 2}, "not a parameter"),
        ({"prompt": "a", "stop": ""}, "stop"),
        ({"prompt": "a", "task": "other"}, "task"),
    ],
    ids=lambda value: repr(value)[:40],
)
def test_a_malformed_request_is_refused_with_its_cause(server, body, words):
    status, text = call(server.url, body)
    assert status == 400 and words in json.loads(text)["error"]["message"]


def test_a_request_that_is_too_large_or_too_slow_or_astray_is_refused(server, complete, monkeypatch):
    with pytest.raises(openai.APIStatusError, match="20,000 bytes") as refusal:
        complete("a" * 20_000)
    assert refusal.value.status_code == 413
    assert call(server.url, iter([b" " * 15_000] * 2))[0] == 413  # chunks state no length
    monkeypatch.setattr("t5_finetune.serving.app.BODY_SECONDS", 0.05)
    assert call(server.url, b"{", headers={"Content-Length": "9"})[0] == 408
    assert call(server.url)[0] == 405
    status, text = call(server.url, {}, "/v1/chat/completions")
    assert status == 404 and "/v1/completions" in text
    for headers in ({"Host": "site.example"}, {"Origin": "https://site.example"}):
        assert call(server.url, {"prompt": "a"}, headers=headers)[0] == 403


@pytest.mark.parametrize("stream", [False, True])
def test_a_full_queue_refuses_and_the_work_of_clients_that_left_is_dropped(server, complete, monkeypatch, stream):
    left = metric(server, 't5_requests_total{status="499"}')
    with one_step_at_a_time(monkeypatch) as (allowed, steps):
        connection = sent(server.url, {"prompt": ["a"] * QUEUE, "max_tokens": 256, "min_tokens": 256, "stream": stream})
        allowed.release()
        wait_until(lambda: metric(server, "t5_texts_running") == 4)
        with pytest.raises(openai.RateLimitError, match="queue") as refusal:
            complete("a")
        assert refusal.value.response.headers["Retry-After"] == "1"
        connection.close()
        wait_until(lambda: metric(server, "t5_texts_held") == 0)
    assert complete(TEXTS[0]).choices[0].text
    assert len(steps[0]) == QUEUE and max(request.position for request in steps[0]) <= 8
    assert metric(server, 't5_requests_total{status="499"}') == left + 1


def test_a_failure_of_the_model_fails_the_requests_in_hand_and_no_later_one(complete, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("t5_finetune.decoding.batch.RunningBatch.advance", lambda *arguments: 1 / 0)
        with pytest.raises(openai.InternalServerError):
            complete("a")
        with pytest.raises(openai.APIError, match="Generation failed"):
            list(complete("a", stream=True))
    assert complete(TEXTS[0]).choices[0].text


def test_mixed_requests_compile_nothing(server, complete):
    random = np.random.default_rng(0)
    requests = [
        {
            "prompt": PAIRS[number % len(PAIRS)][0][: random.integers(1, 200)],
            "max_tokens": int(random.choice([1, 9, 40, 256], p=[0.3, 0.4, 0.25, 0.05])),
            "temperature": float(random.choice([0, 0.3, 1e30])),
            "top_p": random.random(),
            "extra_body": {"top_k": int(random.choice([0, 1, 50, 10**12]))},
        }
        for number in range(60)
    ]

    def compiled():
        return metric(server, "t5_compiled_shapes"), set(Path(os.environ["T5_FINETUNE_CACHE"]).glob("*flow-*/*.pb"))

    before = compiled()
    with ThreadPoolExecutor(8) as pool:
        answers = list(pool.map(lambda request: complete(**request), requests))
    assert all(a.usage.completion_tokens <= r["max_tokens"] for a, r in zip(answers, requests, strict=True))
    assert before[0] > 0 and compiled() == before


def test_an_open_address_needs_a_key_and_a_port_must_be_free(folder, monkeypatch):
    monkeypatch.delenv(KEY_VARIABLE, raising=False)
    with pytest.raises(UserError, match="needs a key"):
        serve(model=folder, host="0.0.0.0", port=0)
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(UserError, match="another port="):
        serve(model=folder, port=taken.getsockname()[1])


@pytest.mark.slow
def test_the_command_checks_its_key_searches_with_beams_finishes_on_sigterm_and_logs_no_text(folder, model):
    arguments = ["--model", folder, "--port", 0, "--beams", 2, "--batch-size", 1, "--precision", "float32"]
    environment = os.environ | {KEY_VARIABLE: "sesame"}
    process = subprocess.Popen(command("serve", *arguments), stderr=subprocess.PIPE, text=True, env=environment)
    try:
        url = next(found[1] for line in process.stderr if (found := re.search(r"^Ready.* (http\S+)/v1", line)))
        with pytest.raises(openai.AuthenticationError):
            client_of(url, "wrong").completions.create(model="any", prompt="private words")
        assert [call(url, path=path)[0] for path in ("/health?private", "/metrics", "/v1/models")] == [200, 401, 401]
        create = client_of(url, "sesame").completions.create
        choices = create(model="any", prompt=TEXTS[1], n=2).choices
        assert [choice.text for choice in choices] == model.generate(TEXTS[1], beams=2, outputs=2)
        long = {"max_tokens": 256, "temperature": 1, "extra_body": {"min_tokens": 256}}
        stream = create(model="any", prompt=["private words"] * 8, stream=True, **long)
        process.send_signal(signal.SIGTERM)
        assert [chunk.choices[0].finish_reason for chunk in stream].count("length") == 8
        assert process.wait(120) == 0 and process.stderr.read() == "Stopped.\n"
    finally:
        process.kill()
