"""As much of vLLM's server as Etude uses. It really samples, and really loads weights."""

import argparse
import base64
import copy
import io
import json
import os
import socket
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler
from socketserver import ThreadingTCPServer

import PIL.Image
import torch
from peft import PeftModel
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    MinPLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

GENERATE = "/inference/v1/generate"


class Refused(Exception):
    """It has a status and a message."""


def load(folder):
    sees = hasattr(AutoConfig.from_pretrained(folder), "vision_config")
    return (AutoModelForImageTextToText if sees else AutoModelForCausalLM).from_pretrained(folder)


def cut(logits, min_p, top_k, top_p, **_):
    for warper in (MinPLogitsWarper(min_p), TopKLogitsWarper(top_k or 1 << 30), TopPLogitsWarper(top_p)):
        logits = warper(None, logits)
    return logits


class Server(ThreadingTCPServer):
    daemon_threads = True
    request_queue_size = 1024

    def __init__(
        self,
        model,
        uds=None,
        logprobs_mode="processed_logprobs",
        enable_lora=True,
        dev_mode=True,
        key=None,
        enable_scale_out=True,
        trust_request_mm_kwargs=True,
    ):
        self.address_family = socket.AF_UNIX if uds else socket.AF_INET
        super().__init__(uds or ("127.0.0.1", 0), Handler)
        self.url = None if uds else f"http://127.0.0.1:{self.server_address[1]}"
        self.name, self.processed, self.key = model, logprobs_mode == "processed_logprobs", key
        self.models = {model: load(model)}
        self.scales_out, self.trusts, self.image_settings = enable_scale_out, trust_request_mm_kwargs, {}
        self.asleep = False
        self.calls, self.faults = [], []
        self.refuses, self.most_tokens = lambda body: False, 1 << 30
        self.turn = threading.Lock()
        self.routes = {"/health": lambda _: "", "/v1/models": self.list, "/v1/completions": self.complete}
        self.routes[GENERATE] = self.generate
        if enable_lora:
            self.routes |= {"/v1/load_lora_adapter": self.load_adapter, "/v1/unload_lora_adapter": self.unload}
        if dev_mode:
            self.routes |= {"/pause": lambda _: {}, "/resume": lambda _: {}, "/collective_rpc": self.reload}
            self.routes |= {"/sleep": lambda _: self.doze(True), "/wake_up": lambda _: self.doze(False)}

    def doze(self, asleep):
        self.asleep = asleep
        print("asleep" if asleep else "awake", flush=True)

    def list(self, _):
        return {"data": [{"id": name, "parent": None if name == self.name else self.name} for name in self.models]}

    def load_adapter(self, body):
        assert not self.asleep
        base = copy.deepcopy(self.models[self.name])
        self.models[body["lora_name"]] = PeftModel.from_pretrained(base, body["lora_path"])
        return "Success"

    def unload(self, body):
        del self.models[body["lora_name"]]
        return "Success"

    def reload(self, body):
        assert (body["method"], self.asleep) == ("reload_weights", False)
        self.models[self.name] = load(body["kwargs"]["weights_path"])

    def complete(self, body):
        tokens, logprobs = self.sample(body["model"], body["prompt"], {}, body)
        return {"choices": [{"token_ids": tokens, "logprobs": {"token_logprobs": logprobs}}]}

    def generate(self, body):
        """Like vLLM, it writes an image's tokens in place of each of the first tokens that stand for one."""
        from vision_models import load_processor

        if not self.scales_out:
            raise Refused(403, "Scale-out endpoints are disabled.")
        if (settings := body.get("mm_processor_kwargs", {})) and not self.trusts:
            raise Refused(400, "Per-request mm_processor_kwargs are disabled by default.")
        assert all(part.keys() == {"type", "url"} and part["type"] == "image_url" for part in body["content_parts"])
        files = (base64.b64decode(part["url"].partition(",")[2]) for part in body["content_parts"])
        images = [PIL.Image.open(io.BytesIO(file)) for file in files]
        processor = self.processor = getattr(self, "processor", None) or load_processor(self.name)

        def process(shown):
            text, options = processor.image_token * len(shown), settings | self.image_settings
            return processor(text=[text], images=[shown], add_special_tokens=False, return_tensors="pt", **options)

        target, waiting, prompt = processor.tokenizer.convert_tokens_to_ids(processor.image_token), images[:], []
        for token in body["token_ids"]:
            prompt += process([waiting.pop(0)])["input_ids"][0].tolist() if token == target and waiting else [token]
        tokens, logprobs = self.sample(body["model"], prompt, dict(process(images)), body["sampling_params"])
        content = [{"token_id": token, "logprob": logprob} for token, logprob in zip(tokens, logprobs, strict=True)]
        choices = [{"token_ids": tokens, "logprobs": {"content": content}}]
        return {"choices": choices, "prompt_token_ids": prompt if body["return_token_ids"] else None}

    @torch.no_grad()
    def sample(self, name, prompt, image_inputs, params):
        assert not self.asleep
        assert {"top_p", "top_k", "min_p", "repetition_penalty"} < set(params)
        assert params["seed"] < 2**63
        model, temperature, tokens, logprobs = self.models[name], params["temperature"], [], []
        generator, most = torch.Generator().manual_seed(params["seed"]), min(params["max_tokens"], self.most_tokens)
        while len(tokens) < most and not set(tokens) & set(params["stop_token_ids"]):
            logits = model(**inputs_of(model, prompt + tokens, image_inputs)).logits[0, -1]
            scaled = cut(logits[None] / (temperature or 1), **params)[0].log_softmax(0)
            tokens.append(int(scaled.exp().multinomial(1, generator=generator) if temperature else scaled.argmax()))
            logprobs.append(float((scaled if self.processed else logits.log_softmax(0))[tokens[-1]]))
        return tokens, logprobs


def inputs_of(model, tokens, image_inputs):
    """The inputs of the model's own forward pass. It takes no placeholder past the images', so that is id 0."""
    ids = torch.tensor([tokens])
    if not image_inputs:
        return {"input_ids": ids}
    placeholder = model.config.image_token_id
    is_image = ids == placeholder
    is_image &= is_image.cumsum(1) <= (image_inputs["input_ids"] == placeholder).sum()
    types = {name: is_image.long() for name in image_inputs if name.endswith("token_type_ids")}
    plain = ids.masked_fill((ids == placeholder) & ~is_image, 0)
    return image_inputs | types | {"input_ids": plain, "attention_mask": torch.ones_like(ids)}


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        server, path = self.server, self.path.partition("?")[0]
        body = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "{}")
        with server.turn:
            server.calls.append((path, body))
            if (
                server.key
                and path.startswith(("/v1", "/inference"))
                and self.headers.get("Authorization") != f"Bearer {server.key}"
            ):
                status, reply = 401, "Unauthorized"
            elif path == "/v1/completions" and server.faults and (fault := server.faults.pop(0)):
                status, reply = fault
            elif path == "/v1/completions" and (len(body.get("stop", [])) > 4 or server.refuses(body)):
                status, reply = 400, "This model's maximum context length is less"
            else:
                try:
                    status, reply = (200, server.routes[path](body)) if path in server.routes else (404, "Not Found")
                except Refused as refusal:
                    status, reply = refusal.args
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
    for flag in ("--enable-lora", "--enable-scale-out", "--trust-request-mm-kwargs"):
        parser.add_argument(flag, action="store_true")
    options = vars(parser.parse_known_args()[0])
    options["enable_lora"] &= os.environ.get("VLLM_ALLOW_RUNTIME_LORA_UPDATING") == "True"
    print("variables:", dict(os.environ), f"folder: {os.stat(os.path.dirname(options['uds'])).st_mode:o}", flush=True)
    Server(
        **options, key=os.environ["VLLM_API_KEY"], dev_mode=os.environ.get("VLLM_SERVER_DEV_MODE") == "1"
    ).serve_forever()
