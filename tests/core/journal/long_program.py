"""The program that wrote fixtures/journal-v*-long.jsonl. It may not change."""

from scaffold import (
    Generation,
    GenerationTask,
    Reward,
    RewardTask,
    ScaffoldingLlm,
    Token,
    Usage,
    Worker,
)

OTHERS = [Token(text="鲸", id=7, logprob=-0.1), Token(text="", logprob=-1e999)]


class Talker(Worker):
    fingerprint = "talker"

    def __init__(self):
        self.calls = 0

    async def _checkpoints(self):
        return {"talker at home": "root=/models/talker"}

    async def run_task(self, task):
        self.calls += 1
        if isinstance(task, RewardTask):
            return Reward(score=len(task.response))
        turns = len(task.prompt)
        tokens = [
            Token(text=f"{turns} é {'la' * 99}", id=turns, logprob=-0.3, top_logprobs=OTHERS),
            Token(text="\n\n"),
        ]
        return Generation(
            text="".join(token.text for token in tokens),
            prompt_token_ids=list(range(1000, 1000 + 5 * turns)),
            logprobs=tokens,
            usage=Usage(completion_tokens=2, calls=1),
        )


def run_the_long_program(journal, talker, steps=4):
    def controller(prompt):
        chat, prefix, results = [], "Hm. " * 200, []
        for step in range(steps):
            chat += [{"role": "user", "content": f"{prompt} {step} {n}"} for n in range(4)]
            piece = yield GenerationTask(prompt=chat, prefix=prefix, logprobs=2)
            prefix += piece.text
            reward = yield RewardTask(prompt=prompt, response=prefix, steps=prefix.split("\n\n"))
            results += [piece, reward]
        kept.extend(results)

    kept, workers = [], {"generation": talker, "reward": talker}
    with ScaffoldingLlm(controller, workers, seed=3, journal=journal) as llm:
        llm.generate("Go on.")
    return kept
