"""An environment in the classic interface of `verifiers`, whose prompts differ only in their picture."""

import verifiers as vf
from datasets import Dataset
from pictures import as_url


def right(completion, answer):
    return float(completion[-1]["content"] == answer)


def row(colour):
    parts = [{"type": "text", "text": "Colour?"}, {"type": "image_url", "image_url": {"url": as_url(colour)}}]
    return {"prompt": [{"role": "user", "content": parts}], "answer": colour}


def load_environment():
    return vf.SingleTurnEnv(dataset=Dataset.from_list([row("red"), row("blue")]), rubric=vf.Rubric([right]))
