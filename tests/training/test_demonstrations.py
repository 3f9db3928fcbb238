"""Whether the model should imitate a column, and the samples that conversations become."""

from types import SimpleNamespace

import pytest
from chat_models import PLAIN, TAGS, byte_tokenizer
from families import FAMILIES, tokenizer_of

from etude.data.problems import load_problems
from etude.jobs.inputs import read_inputs
from etude.models.prompts import Prompter
from etude.rewards.right_replies import ReplyGrader
from etude.training.demonstrations import conversation_samples, demonstration, find_right_replies, why_not_imitated
from etude.types import Group, Problem, Rollout

WORKING = "Let us add the two of them up one step at a time, and so we get "
NUMBERS, LABELS = [str(n) for n in range(10, 18)], ["card", "loan", "fraud", "bill"] * 2


def last_word(completion, answer):
    return float(completion.split()[-1:] == answer.split()[-1:])


def verdict(reward, answers, reply, in_thought=False):
    """`reply` gives the model's reply from a row's answer. A token is a word, and each has two."""
    rows = [{"prompt": f"Row {number}?", "answer": answer} for number, answer in enumerate(answers)]
    inputs = read_inputs({"data.train": rows, "reward.use": reward})
    bank, grade = inputs.problems("data.train"), ReplyGrader(inputs.grader, lambda _, text: [0] * 2 * len(text.split()))
    [right], replies = find_right_replies(inputs.config, grade, bank), [(p, reply(p.answer)) for p in bank]
    trial = [
        Group(p, [Rollout([], 0, grade.encode(p, text), text=text, reward=own.reward, in_thought=in_thought)])
        for (p, text), own in zip(replies, grade(replies), strict=True)
    ]
    return why_not_imitated(grade, right, trial)


@pytest.mark.parametrize(
    ("reward", "answers", "reply", "fault"),
    [
        (last_word, NUMBERS, lambda _: "99", None),
        (last_word, NUMBERS, lambda _: WORKING + "99", "hold no working"),
        (last_word, list("ABCDABCD"), lambda _: WORKING + "E", "hold no working"),
        (last_word, LABELS, lambda answer: WORKING + answer, "hold no working"),
        (
            lambda completion, answer: float(sum(map(int, completion.split("+"))) == int(answer)),
            NUMBERS,
            lambda _: "1 + 2",
            "hold no working",
        ),
        ("exact", NUMBERS, lambda answer: WORKING + answer, "hold no working"),
        (last_word, list("12121212"), lambda _: "1 + 3", "hold no working"),
        # A model that chats, where a label is wanted or the reward takes nothing but the answer.
        (last_word, LABELS, lambda _: WORKING + "nowhere", None),
        ("exact", list("12121212"), lambda answer: WORKING + answer, None),
        ("exact", list("01234567"), lambda answer: WORKING + answer, None),  # Each is in its prompt.
        ("exact", LABELS, lambda answer: f"<think>Hm.</think>{answer}", "hold no thought"),
        (last_word, [f"<think>So.</think> {n}" for n in NUMBERS], lambda _: "<think>Hm.</think> 99", None),
        # Another's working is imitated only by a model that is seldom right with its own.
        (last_word, [WORKING + n for n in NUMBERS], lambda _: WORKING + "99", None),
        (last_word, [WORKING + n for n in NUMBERS], lambda answer: f"Well. {answer}", "often right"),
        (lambda completion, answer: 1.0 * completion.count(answer), NUMBERS, lambda answer: 2 * answer, "earn more"),
    ],
)
def test_reasoning_is_never_trained_away(reward, answers, reply, fault):
    found = verdict(reward, answers, reply)
    assert found is None if fault is None else fault in found


def test_a_thought_that_the_prompt_opens_counts():
    assert "hold no thought" in verdict("exact", LABELS, lambda _: "Hm", in_thought=True)


CALL = {"type": "function", "id": "a" * 9, "function": {"name": "weather", "arguments": {"city": "Oslo"}}}
CONVERSATION = [
    {"role": "user", "content": "Hello?"},
    {"role": "assistant", "content": "Greetings."},
    {"role": "user", "content": "Rain?"},
    {"role": "assistant", "content": "", "tool_calls": [CALL]},
    {"role": "tool", "name": "weather", "tool_call_id": CALL["id"], "content": "Drizzle"},
    {"role": "assistant", "content": "Somewhat."},
]


def trained_texts(tokenizer, row):
    [problem] = load_problems([row], "train", read_inputs({}).config.data)
    samples = conversation_samples(problem, None, Prompter(tokenizer), None)
    return [tokenizer.decode([t for t, trains in zip(s.tokens, s.mask, strict=True) if trains]) for s in samples]


@pytest.mark.parametrize("name", FAMILIES)
def test_every_turn_of_the_assistants_is_trained_on_once_and_no_other(name):
    pytest.importorskip("trl")
    text = "".join(trained_texts(tokenizer_of(FAMILIES[name]), {"messages": CONVERSATION}))
    assert [text.count(word) for word in ("Greetings.", "weather", "Oslo", "Somewhat.")] == [1] * 4
    assert not any(word in text for word in ("Hello", "Rain", "Drizzle"))


@pytest.mark.parametrize("template", [PLAIN, TAGS])
def test_turns_share_one_sample_and_each_ends_with_its_stop_token(template):
    call = '<tool_call>{"name": "weather", "arguments": {"city": "Oslo"}}</tool_call>'
    tokenizer = byte_tokenizer(template)
    assert trained_texts(tokenizer, {"messages": CONVERSATION}) == [f"Greetings.</s>{call}</s>Somewhat.</s>"]
    row = {"prompt": CONVERSATION[:3], "completion": CONVERSATION[3:]}
    assert trained_texts(tokenizer, row) == [f"{call}</s>Somewhat.</s>"]


@pytest.mark.parametrize("name", FAMILIES)
def test_a_plain_reply_is_never_left_inside_a_thought(name):
    pytest.importorskip("trl")
    prompter = Prompter(tokenizer_of(FAMILIES[name]))
    sample = demonstration(Problem("Rain?", None, {}, "row 1"), "Somewhat.", prompter, None)
    before, _, after = prompter.verbatim(sample.tokens).partition("Somewhat.")
    assert not prompter.leaves_thought_open(prompter.encode_text(before), "")
    assert prompter.encode_text(after) == sample.tokens[-1:]
    assert sample.tokens[-1] in prompter.turn_ends


def test_a_template_that_moves_the_system_prompt_trains_after_the_prompt_that_is_sampled_from():
    template = (
        "{% for m in messages[1:] %}{% if m.role == 'user' %}[{% if loop.last %}{{ messages[0].content }} {% endif %}"
        "{{ m.content }}]{% else %}{{ m.content }}</s>{% endif %}{% endfor %}"
    )
    prompter = Prompter(byte_tokenizer(template), system="Be brief.")
    sample = demonstration(Problem("Rain?", None, {}, "row 1"), "Somewhat.", prompter, None)
    start = sample.mask.index(True)
    texts = map(prompter.verbatim, (sample.tokens[:start], sample.tokens[start:]))
    assert list(texts) == ["[Be brief. Rain?]", "Somewhat.</s>"]


def test_a_judge_is_sent_no_column_that_may_be_private():
    inputs = read_inputs({"data.train": [{"prompt": "Rain?", "answer": "No.", "patient": "A name"}]})
    sent = []

    def record(replies):
        sent.extend(text for _, text in replies)

    grade = SimpleNamespace(asks_a_server=True, try_on=record)
    assert (find_right_replies(inputs.config, grade, inputs.problems("data.train")), sent) == ([], ["No."])
