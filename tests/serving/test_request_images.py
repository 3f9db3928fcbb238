"""Images in requests: from an agent in any turn, to `etude serve`, and in a chat."""

import base64
import io
import json
from pathlib import Path

import openai
import pytest
import vision_models
from serving import served
from starlette.responses import Response
from talking_runs import evaluated, serving, varied
from vision_models import picture

import etude
from etude.images.tokens import images_of
from etude.jobs.talking import open_chat

SMALL = {"rollout": {"problems": 1, "group": 2, "max_tokens": 6}, "optim": {"dtype": "float32"}, "objective": "rloo"}


def png(seed):
    picture(seed).save(file := io.BytesIO(), "png")
    return file.getvalue()


def data_url(seed):
    return f"data:image/png;base64,{base64.b64encode(png(seed)).decode()}"


def showing(url, text="What?", role="user"):
    return {"role": role, "content": [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": text}]}


def reply(client, *messages):
    return client.chat.completions.create(model="any", messages=messages).choices[0].message.content


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return vision_models.save("SmolVLM", tmp_path_factory.mktemp("sees"))


@pytest.fixture(scope="module")
def run(model, tmp_path_factory):
    rows = [{"prompt": "What?", "image": picture(seed)} for seed in range(4)]
    out = tmp_path_factory.mktemp("seeing") / "run"
    return etude.train(model=model, data=rows[3:], eval=rows[:3], reward=varied, steps=1, out=out, **SMALL).path


def test_held_out_pictures_get_the_replies_of_the_evaluation(run):
    assert len(set(replies := evaluated(run))) > 1
    with serving(run) as client:
        assert [reply(client, showing(data_url(seed))) for seed in range(3)] == replies
    chat = open_chat(run)
    Path("two.png").write_bytes(png(2))
    as_parts = [{"role": "user", "content": [{"type": "image", "image": picture(1)}, "What?"]}]
    assert [chat("What?", images=picture(0)), chat(as_parts), chat("What?", images=["two.png"])] == replies


def test_a_server_reads_no_file_and_fetches_only_if_it_may(run):
    (file := Path("secret.png").absolute()).write_bytes(png(0))
    fetched = []

    async def site(scope, receive, send):
        if scope["type"] == "http":
            fetched.append(scope["path"])
            await Response(png(0))(scope, receive, send)

    with served(site) as url:
        causes = dict.fromkeys((str(file), file.name, file.as_uri()), "must be a data URL")
        causes |= {f"{url}/a.png": "data.fetch_images", data_url(0)[:200]: "messages.0: the image is"}
        with serving(run) as client:
            for given, cause in causes.items():
                with pytest.raises(openai.BadRequestError, match=cause):
                    reply(client, showing(given))
            with pytest.raises(openai.BadRequestError, match="limit of 256 images"):
                reply(client, *[showing(data_url(0))] * 257)
        assert fetched == []
        with serving(run, **{"data.fetch_images": True}) as client:
            assert reply(client, showing(f"{url}/a.png")) == evaluated(run)[0]
            with pytest.raises(openai.BadRequestError, match="must be a data URL"):
                reply(client, showing(file.as_uri()))


def test_a_model_that_cannot_see_is_named():
    with serving("tiny") as client, pytest.raises(openai.BadRequestError, match="'tiny' cannot see"):
        reply(client, showing(data_url(0)))


def test_an_agent_shows_its_rows_image_and_others_in_later_turns_and_all_is_one_sequence(model):
    Path("secret.png").write_bytes(png(0))
    sequences = []

    def agent(problem, base_url, api_key):
        client, messages = openai.OpenAI(base_url=base_url, api_key=api_key), problem.messages
        for seed in (1, 2, None):
            said = reply(client, *messages)
            messages = [*messages, {"role": "assistant", "content": said}, showing(data_url(seed or 0))]
        with pytest.raises(openai.BadRequestError, match="must be a data URL"):
            reply(client, showing("secret.png"))
        return varied(said)

    class Noting(etude.Callback):
        def on_batch(self, groups):
            for rollout in groups[0].rollouts:
                images = images_of(rollout.prompt + rollout.with_inserted(rollout.tokens, lambda token: token))
                sequences.append([image.open().tobytes() for image in images])

    rows = [{"prompt": "What?", "image": picture(0)}]
    done = etude.train(model=model, data=rows, agent=agent, callbacks=[Noting], steps=1, **SMALL)
    assert sequences == [[picture(seed).tobytes() for seed in range(3)]] * 2
    assert done.metrics[-1]["grad_norm"] > 0
    assert len(json.loads((done.path / "samples.jsonl").read_text().splitlines()[0])["messages"]) == 4
