import pytest
from families import Family, tokenizer_of
from helpers import DR_GRPO
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import PreTrainedTokenizerFast

from etude import EtudeError
from etude.algorithms.credit import credit
from etude.envs.question import QUESTION
from etude.jobs.inputs import read_inputs
from etude.models.prompts import Prompter
from etude.rollout.driver import Player, finish
from etude.rollout.episode import Rules
from etude.rollout.runner import Grading, Runner
from etude.types import ACTOR, Problem, Sampling

START, END, TURN = 0, 1, 2
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{{ m.role[0] }}:{{ m.content }}<turn>{% endfor %}"
    "{% if add_generation_prompt %}a:{{ mood }}{% endif %}"
)


def make_tokenizer(template=TEMPLATE, framing="<s> $A"):
    pieces = ["<s>", "</s>", "<turn>", *sorted(pre_tokenizers.ByteLevel.alphabet()), "ab"]
    core = Tokenizer(models.BPE({piece: index for index, piece in enumerate(pieces)}, [("a", "b")]))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    core.post_processor = processors.TemplateProcessing(framing, special_tokens=[("<s>", START), ("</s>", END)])
    core.add_special_tokens(["<turn>"])
    return PreTrainedTokenizerFast(tokenizer_object=core, bos_token="<s>", eos_token="</s>", chat_template=template)


def problem(prompt, **row):
    return Problem(prompt, "ab", row, "here")


def turns(**contents):
    return [{"role": role, "content": content} for role, content in contents.items()]


@pytest.mark.parametrize(
    ("template", "settings", "given", "expected"),
    [
        (TEMPLATE, {}, problem("Hi"), "<s>u:Hi<turn>a:"),
        (TEMPLATE, {"chat": False}, problem("Hi"), "<s>Hi"),
        (TEMPLATE, {"chat": False}, problem("<s>Hi"), "<s>Hi"),
        (TEMPLATE, {"chat": False}, problem(turns(user="Hi")), "<s>u:Hi<turn>a:"),
        (TEMPLATE, {"system": "Be"}, problem("Hi"), "<s>s:Be<turn>u:Hi<turn>a:"),
        (TEMPLATE, {"system": "Be"}, problem(turns(system="Own", user="Hi")), "<s>s:Own<turn>u:Hi<turn>a:"),
        (TEMPLATE, {"chat_args": {"mood": "!"}}, problem("Hi"), "<s>u:Hi<turn>a:!"),
        (TEMPLATE, {"chat_args": {"mood": "!"}}, problem("Hi", chat_template_kwargs={"mood": "?"}), "<s>u:Hi<turn>a:?"),
        (TEMPLATE, {}, problem(turns(user="Hi", assistant="Well")), "<s>u:Hi<turn>a:Well"),
        (TEMPLATE, {"system": "Be"}, problem("Hi", system="Own"), "<s>s:Own<turn>u:Hi<turn>a:"),
        (None, {}, problem("Hi"), "<s>Hi"),
        (None, {"system": "Be"}, problem(turns(user="Hi")), "<s>Be\n\nHi"),
    ],
)
def test_what_the_model_sees_with_one_start_token(template, settings, given, expected):
    tokenizer = make_tokenizer(template)
    assert tokenizer.decode(Prompter(tokenizer, **settings).encode(given)) == expected


def test_a_prompt_is_not_closed_with_an_end_token():
    assert END not in Prompter(make_tokenizer(None, "<s> $A </s>")).encode(problem("Hi"))


def test_a_demonstration_ends_as_the_template_ends_a_turn():
    assert Prompter(make_tokenizer()).encode_reply(problem("Hi"), "Yo")[-1] == TURN
    assert Prompter(make_tokenizer(None)).encode_reply(problem("Hi"), "Yo")[-1] == END


def test_a_template_that_refuses_names_the_row():
    with pytest.raises(EtudeError, match=r"refuses here .*no system"):
        Prompter(make_tokenizer("{{ raise_exception('no system') }}")).encode(problem("Hi"))


def test_training_uses_the_sampled_pieces_and_the_prompt_they_came_from():
    tokenizer = make_tokenizer(TEMPLATE.replace("m.content", "m.content.split('|')[-1]"))  # Rewrites earlier turns.
    grader = read_inputs({"reward.use": "exact"}).grader
    pieces = tokenizer.convert_tokens_to_ids(["a", "b", "."])  # The last is a stop id that is not a special token.
    assert tokenizer.encode("ab", add_special_tokens=False) != pieces[:2]

    class Engine:
        def generate(self, rollouts, sampling):
            for rollout in rollouts:
                rollout.tokens, rollout.finish = pieces, "stop"

    rules = Rules(QUESTION, {ACTOR: Player(ACTOR, Prompter(tokenizer), Engine())})
    asked = problem([*turns(user="Hi", assistant="hm|Yo"), *turns(user="So?")])
    [group] = finish(Runner(rules, Sampling(5), (0,), Grading(grader.grade)).run([asked], 2)).groups
    sampled = group.rollouts[0]
    assert (sampled.text, sampled.reward) == ("ab", 1)
    assert credit([group], DR_GRPO)[0].tokens == tokenizer.encode("u:Hi<turn>a:Yo<turn>u:So?<turn>a:") + pieces
    assert sampled.seed != group.rollouts[1].seed


@pytest.mark.parametrize("template", ["gemma4_v10", "gemma4", "qwen3_5_nothink", "llama3_1", "mistral_v3"])
def test_a_reply_is_imitated_after_the_prompt_that_sampling_uses(template):
    """The first template asks for a reply with an empty thought, which it leaves out of a past turn."""
    prompter = Prompter(tokenizer_of(Family("", template, "", "")), system="Be brief.")
    problem = Problem("Hi", None, {}, "row 1")
    prompt, reply = prompter.encode_turn(problem, {"role": "assistant", "content": "Yo"})
    assert prompt == prompter.encode(problem)
    assert prompter.transcribe([reply])[0].strip() == "Yo"
    assert reply[-1] in prompter.turn_ends
