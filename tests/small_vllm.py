"""As much of vLLM's server as Etude uses. It really samples, and really loads weights."""

import argparse
import copy
import json
import os
import socket
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler
from socketserver import ThreadingTCPServer

import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM, MinPLogitsWarper, TopKLogitsWarper, TopPLogitsWarper


def cut(logits, min_p, top_k, top_p, **_):
    for warper in (MinPLogitsWarper(min_p), TopKLogitsWarper(top_k or 1 << 30), TopPLogitsWarper(top_p)):
        logits = warper(None, logits)
    return logits


class Server(ThreadingTCPServer):
    daemon_threads = True
    request_queue_size = 1024

    def __init__(self, model, uds=None, logprobs_mode="processed_logprobs", enable_lora=True, dev_mode=True, key=None):
        self.address_family = socket.AF_UNIX if uds else socket.AF_INET
        super().__init__(uds or ("127.0.0.1", 0), Handler)
        self.url = None if uds else f"http://127.0.0.1:{self.server_address[1]}"
        self.name, self.processed, self.key = model, logprobs_mode == "processed_logprobs", key
        self.models = {model: AutoModelForCausalLM.from_pretrained(model)}
        self.asleep = False
        self.calls, self.faults = [], []
        self.refuses, self.most_tokens = lambda body: False, 1 << 30
        self.turn = threading.Lock()
        self.routes = {"/health": lambda _: "", "/v1/models": self.list, "/v1/completions": self.complete}
        if enable_lora:
            self.routes |= {"/v1/load_lora_adapter": self.load, "/v1/unload_lora_adapter": self.unload}
        if dev_mode:
            self.routes |= {"/pause": lambda _: {}, "/resume": lambda _: {}, "/collective_rpc": self.reload}
            self.routes |= {"/sleep": lambda _: self.doze(True), "/wake_up": lambda _: self.doze(False)}

    def doze(self, asleep):
        self.asleep = asleep
        print("asleep" if asleep else "awake", flush=True)

    def list(self, _):
        return {"data": [{"id": name, "parent": None if name == self.name else self.name} for name in self.models]}

    def load(self, body):
        assert not self.asleep
        base = copy.deepcopy(self.models[self.name])
        self.models[body["lora_name"]] = PeftModel.from_pretrained(base, body["lora_path"])
        return "Success"

    def unload(self, body):
        del self.models[body["lora_name"]]
        return "Success"

    def reload(self, body):
        assert (body["method"], self.asleep) == ("reload_weights", False)
        self.models[self.name] = AutoModelForCausalLM.from_pretrained(body["kwargs"]["weights_path"])

    @torch.no_grad()
    def complete(self, body):
        assert not self.asleep
        assert {"top_p", "top_k", "min_p", "repetition_penalty"} < set(body)
        assert body["seed"] < 2**63
        model, temperature, tokens, logprobs = self.models[body["model"]], body["temperature"], [], []
        generator = torch.Generator().manual_seed(body["seed"])
        while len(tokens) < min(body["max_tokens"], self.most_tokens) and not set(tokens) & set(body["stop_token_ids"]):
            logits = model(input_ids=torch.tensor([body["prompt"] + tokens])).logits[0, -1]
            scaled = cut(logits[None] / (temperature or 1), **body)[0].log_softmax(0)
            tokens.append(int(scaled.exp().multinomial(1, generator=generator) if temperature else scaled.argmax()))
            logprobs.append(float((scaled if self.processed else logits.log_softmax(0))[tokens[-1]]))
        return {"choices": [{"token_ids": tokens, "logprobs": {"token_logprobs": logprobs}}]}


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        server, path = self.server, self.path.partition("?")[0]
        body = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "{}")
        with server.turn:
            server.calls.append((path, body))
            if server.key and path.startswith("/v1") and self.headers.get("Authorization") != f"Bearer {server.key}":
                status, reply = 401, "Unauthorized"
            elif path == "/v1/completions" and server.faults and (fault := server.faults.pop(0)):
                status, reply = fault
            elif path == "/v1/completions" and (len(body.get("stop", [])) > 4 or server.refuses(body)):
                status, reply = 400, "This model's maximum context length is less"
            else:
                status, reply = (200, server.routes[path](body)) if path in server.routes else (404, "Not Found")
        self.send_response(status)
        self.end_headers()
        self.wfile.write((reply if isinstance(reply, str) else json.dumps(reply)).encode())

    do_GET = do_POST

    def log_message(self, *_):
        pass


@contextmanager
def serving(model, **options):
    with Server(model, **options) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("model")
    parser.add_argument("--uds")
    parser.add_argument("--logprobs-mode", default="raw_logprobs")
    parser.add_argument("--enable-lora", action="store_true")
    options = vars(parser.parse_known_args()[0])
    options["enable_lora"] &= os.environ.get("VLLM_ALLOW_RUNTIME_LORA_UPDATING") == "True"
    print("variables:", dict(os.environ), f"folder: {os.stat(os.path.dirname(options['uds'])).st_mode:o}", flush=True)
    Server(
        **options, key=os.environ["VLLM_API_KEY"], dev_mode=os.environ.get("VLLM_SERVER_DEV_MODE") == "1"
    ).serve_forever()
