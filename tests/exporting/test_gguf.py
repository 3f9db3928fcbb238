"""GGUF exports, against the real llama.cpp and Ollama."""

import os
import shutil
import socket
import subprocess
import time
from contextlib import closing, suppress
from pathlib import Path

import exported_runs
import httpx2
import pytest
from chat_models import PLAIN, byte_tokenizer
from exported_runs import ROWS, SYSTEM, chat_tokenizer
from tiny_models import make_model

import etude
from etude.exporting import llama_cpp
from etude.exporting.chat_template import RunPrompt
from etude.exporting.llama_server import LlamaServer
from etude.exporting.ollama import modelfile
from etude.jobs.export_check import Checker
from etude.types import Sampling

run = exported_runs.run


@pytest.fixture(scope="module")
def tools():
    pytest.importorskip("sentencepiece", reason="needs the `gguf` extra")
    try:
        return list(map(llama_cpp.find_tool, (llama_cpp.CONVERTER, llama_cpp.QUANTIZER, llama_cpp.SERVER)))
    except etude.EtudeError as error:
        pytest.skip(str(error))


@pytest.fixture(scope="module")
def exported(tools, run, tmp_path_factory):
    return etude.export(run, tmp_path_factory.mktemp("gguf"), format="gguf", quantize="Q8_0")


@pytest.mark.xdist_group("gguf")
def test_llama_cpp_gives_the_runs_answers_to_bare_questions(exported, run):
    assert sorted(os.listdir(exported)) == ["Modelfile", "README.md", "model.gguf"]
    assert "| This export, on the same problems | 100.0% (" in (exported / "README.md").read_text()
    assert (exported / "model.gguf").stat().st_size < (run.model / "model.safetensors").stat().st_size / 3
    assert not any(b"private-place" in file.read_bytes() for file in exported.iterdir())
    with closing(LlamaServer(exported)) as server:
        server.wait_until_ready()
        assert server.request("/props", None)["default_generation_settings"]["params"]["temperature"] == 0
        for row in ROWS:
            messages = [{"role": "user", "content": row["prompt"]}]
            reply = server.request("/v1/chat/completions", {"messages": messages, "max_tokens": 9})
            assert reply["choices"][0]["message"]["content"] == row["answer"]
        whole = [{"role": "system", "content": SYSTEM}, *messages]
        expected = chat_tokenizer().apply_chat_template(whole, add_generation_prompt=True, mood="!")
        assert server.chat_prompt(messages) == expected["input_ids"]


@pytest.mark.xdist_group("gguf")
@pytest.mark.skipif(not shutil.which("ollama"), reason="needs Ollama")
def test_ollama_gives_them_too(exported):
    with socket.create_server(("127.0.0.1", 0)) as free:
        host = f"127.0.0.1:{free.getsockname()[1]}"
    variables = {"PATH": os.environ["PATH"], "HOME": os.getcwd(), "OLLAMA_HOST": host, "OLLAMA_NO_CLOUD": "1"}
    client = httpx2.Client(base_url=f"http://{host}", trust_env=False, timeout=120)
    with client, subprocess.Popen(["ollama", "serve"], env=variables) as server:
        try:
            while server.poll() is None:
                with suppress(httpx2.ConnectError):
                    client.get("/")
                    break
                time.sleep(0.1)
            subprocess.run(["ollama", "create", "trained"], env=variables, cwd=exported, check=True)
            for row in ROWS:
                body = {"model": "trained", "stream": False, "messages": [{"role": "user", "content": row["prompt"]}]}
                body["options"] = {"num_thread": 1}
                assert client.post("/api/chat", json=body).json()["message"]["content"] == row["answer"]
            turns = [{"role": role, "content": role[0]} for role in ("system", "user", "assistant", "user")]
            for given, whole in ((turns, turns), (turns[1:], [{"role": "system", "content": SYSTEM}, *turns[1:]])):
                shown = client.post("/api/chat", json=body | {"messages": given, "_debug_render_only": True}).json()
                expected = chat_tokenizer().apply_chat_template(
                    whole, tokenize=False, add_generation_prompt=True, mood="!"
                )
                assert shown["_debug_info"]["rendered_template"] == expected
        finally:
            server.terminate()


def test_a_family_that_llama_cpp_lacks_is_named_before_any_work(tools, monkeypatch):
    (tokenizer := byte_tokenizer(PLAIN)).save_pretrained("opt")
    make_model("opt", vocab_size=len(tokenizer)).save_pretrained("opt")
    etude.train(model="opt", data=ROWS, reward="exact", steps=0, out="run")
    monkeypatch.delattr(Checker, "score_run")
    with pytest.raises(etude.EtudeError, match=r"cannot convert this model \(OPTForCausalLM, .*is not supported"):
        etude.export("run", "gguf", format="gguf")
    assert not list(Path().glob("*gguf*"))


@pytest.mark.parametrize("missing", [llama_cpp.CONVERTER, llama_cpp.QUANTIZER, llama_cpp.SERVER])
def test_a_missing_tool_is_named_before_any_work(run, missing, monkeypatch):
    Path("tools/build/bin").mkdir(parents=True)
    for name in {llama_cpp.CONVERTER, llama_cpp.QUANTIZER, llama_cpp.SERVER} - {missing}:
        Path("tools/build/bin", name).touch()
    monkeypatch.setenv("ETUDE_LLAMA_CPP", "tools")
    with pytest.raises(etude.EtudeError, match=f"needs llama.cpp's {missing}, which is not in ETUDE_LLAMA_CPP=tools"):
        etude.export(run, "gguf", format="gguf", quantize="q8_0")
    assert not list(Path().glob("*gguf*"))


@pytest.mark.parametrize(("text", "has_line"), [("Be brief.\nVery.", True), (SYSTEM, False), ('Say "no"', False)])
def test_a_system_prompt_cannot_end_its_place_in_the_modelfile(text, has_line):
    tokenizer = chat_tokenizer("{% raw %}" + text + "{% endraw %}{{ messages[0].content }}")
    prompt = RunPrompt([{"role": "system", "content": text}])
    pieces = modelfile(["model.gguf"], tokenizer, prompt, Sampling(8, 0, stop=("\n",)), ["</s>"]).split('"""')
    assert pieces[0] == "FROM ./model.gguf\nTEMPLATE "
    assert pieces[3:-1:2] == [text] * has_line + ["\n"]
    assert "SYSTEM x" not in "".join(pieces[::2])
