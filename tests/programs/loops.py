"""Memory that is kept from one pass of a job's loop to the next, and memory that only looks so."""

import collections
import random
import threading
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import torch
from forked import run_each
from public_reports import layers, rows
from torch import nn


class Embedder:
    def __init__(self, fixed):
        self.model, self.by_user, self.fixed = layers(2).eval(), {}, fixed

    @torch.inference_mode()
    def answer(self, user):
        states = self.model(rows(random.Random(user).randint(8, 40)))
        if user % 3 == 0:
            first = states[0]
            self.by_user[user] = first.cpu() if self.fixed else first  # keeps a view


def http_server(fixed, requests):
    """Python's handlers do all their work inside `__init__`, each on a thread of its own."""
    service = Embedder(fixed)

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            service.answer(int(self.path[1:]))
            self.send_response(204)
            self.end_headers()

        def log_message(self, *_):
            pass

    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.handle_error = lambda *_: None
    threading.Thread(target=server.serve_forever, daemon=True).start()
    client = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    for user in range(requests):
        try:
            client.open(f"http://127.0.0.1:{server.server_port}/{user}").close()
        except ConnectionError:
            raise torch.OutOfMemoryError from None


def thread_pool(fixed, requests):
    service = Embedder(fixed)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(service.answer, range(requests)))


class Run:
    """All of its work is done as it is built."""

    def __init__(self, fixed, steps):
        self.model, self.outputs = layers(2), []
        for _ in range(steps):
            output = self.model(rows(32))
            output.mean().backward()
            self.outputs.append(output[:1].detach().cpu() if fixed else output.detach())  # in init


def loop_in_a_constructor(fixed, steps):
    Run(fixed, steps)


def leak_under_a_fraction(fixed):
    torch.cuda.set_per_process_memory_fraction(0.25)
    Run(fixed, 100)


def batch_under_a_fraction():
    torch.cuda.set_per_process_memory_fraction(0.25)
    layers(8)(rows(128)).mean().backward()


class Fold:
    def __init__(self, fixed):
        self.model, self.ramp = layers(6, 4096), 4
        self.optimizer = torch.optim.AdamW(self.model.parameters(), fused=True)
        factor = (lambda step: step / 4) if fixed else (lambda step: step / self.ramp)
        self.schedule = torch.optim.lr_scheduler.LambdaLR(self.optimizer, factor)

    def train(self):
        for _ in range(9):
            self.optimizer.zero_grad()
            self.model(rows(1, 4096)).mean().backward()
            self.optimizer.step()
            self.schedule.step()


def folds_in_a_cycle(fixed):
    for _ in range(10):
        Fold(fixed).train()


def first_optimizer_step(fixed):
    """Its hundreds of temporaries come from one line, one after another."""
    model = nn.Sequential(*(nn.Linear(800, 800, device="cuda") for _ in range(320)))
    optimizer = torch.optim.AdamW(model.parameters(), fused=fixed or None)
    for _ in range(3):
        model(torch.ones(4, 800, device="cuda")).mean().backward()
        optimizer.step()
        optimizer.zero_grad()


def full_ring_and_a_long_input():
    model, ring = layers(6), collections.deque(maxlen=20)
    for step in range(80):
        output = model(rows(400 if step == 79 else 32))
        output.mean().backward()
        ring.append(output.detach())


def a_few_large_results(fixed):
    model, results = layers(1), []
    with torch.no_grad():
        for _ in range(12):
            result = model(rows(600))
            results.append(result[:1].cpu() if fixed else result)  # a_few_large_results


def result_extended_by_copying(fixed):
    model, gathered = layers(1), rows(0)
    with torch.no_grad():
        for _ in range(12):
            output = model(rows(300))
            if not fixed:
                gathered = torch.cat([gathered, output])  # result_extended_by_copying


def leak_from_the_line_of_every_layer():
    """The running step's own tensors come from the line that grows, and are no part of that."""
    model, kept = nn.Sequential(*(nn.Linear(1024, 1024) for _ in range(12))).cuda(), []
    for _ in range(100):
        output = model(rows(64))
        output.mean().backward()
        kept.append(output.detach())


def store_larger_than_the_gaps():
    """The gaps would have made room too."""
    rows(3400)
    table = [rows(100) for _ in range(34)]
    del table[::4]
    rows(400)


if __name__ == "__main__":
    run_each(globals())
