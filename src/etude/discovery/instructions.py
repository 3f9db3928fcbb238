"""What a proposer is told to do to a parent, by how well the parent does."""

import numpy as np

from etude.discovery.programs import OBSERVE, REWARD

# Each instruction, with the function that must be the proposer's to write.
NOTHING_LEARNED = {
    "Change the observation: give the agent what it must know to act, relative to itself, and drop the rest.": OBSERVE,
    "Change the reward: pay for each stage on the way to success, so that an untrained agent meets it at once.": REWARD,
    "Look for a way to earn this reward without succeeding, such as standing still or ending early. Close it.": REWARD,
    "Simplify: keep only the few entries and terms that the first stage of the task needs.": None,
}
SOMETIMES_SUCCEEDS = {
    "Find the stage at which episodes fail, and add what the agent needs to see there.": OBSERVE,
    "Find the stage at which episodes fail, and make progress through it pay.": REWARD,
    "Rebalance the terms, so that none drowns the others and a success earns more than any failure.": REWARD,
    "Simplify: remove the entries and terms that do nothing, so that the agent learns sooner.": None,
}
OFTEN_SUCCEEDS = {
    "Make one small change to the observation, for the episodes that still fail.": OBSERVE,
    "Make one small change to the reward, for the episodes that still fail.": REWARD,
    "Keep what works, and remove whatever only slows learning.": None,
}
ON_PLATEAU = "The last several candidates gained nothing, so small changes are used up. Try a different idea."
OFTEN = 0.6


def instruction(success: float, has_learned: bool, parts: tuple[str, ...], rng: np.random.Generator) -> str:
    band = NOTHING_LEARNED if not has_learned else OFTEN_SUCCEEDS if success >= OFTEN else SOMETIMES_SUCCEEDS
    return str(rng.choice([text for text, part in band.items() if part in (None, *parts)]))
