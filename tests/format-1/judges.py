from etude.teams import Environment, Outcome


def digits(completion, **_):
    return sum(int(own) for own in completion if own.isdigit()) / 20


class Relay(Environment):
    roles = ("first", "second")

    def start(self, problem):
        return problem.prompt

    def prompt(self, state, role):
        return state

    def step(self, state, role, reply):
        return Outcome(state + reply[:1], team=digits(reply))
