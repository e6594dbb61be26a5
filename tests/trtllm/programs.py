"""Small controllers and a scripted worker that the tests of `scaffold.trtllm` share."""

from scaffold import Generation, Usage
from scaffold.trtllm import Controller, GenerationTask, ScaffoldingLlm
from scaffold.workers import FunctionWorker
from tests.core.helpers import PATIENCE


class Program(Controller):
    """Its `process` is the given function of the first task."""

    def __init__(self, function):
        self.function = function

    def process(self, tasks, **kwargs):
        return self.function(tasks[0], **kwargs)


def run(controller, workers, prompt="q", **settings):
    """The finished result of one request, failed or not."""
    controller = controller if isinstance(controller, Controller) else Program(controller)
    with ScaffoldingLlm(controller, workers, timeout=PATIENCE, **settings) as llm:
        llm.enable_output_task_collection()
        return llm.generate([prompt])[0]


def filled(task, workers, **settings):
    def program(_):
        yield [task]

    run(program, workers, **settings).result()
    return task


def ask(prompt, **fields):
    return GenerationTask(input_str=prompt, **fields)


def cut(text, **fields):
    return Generation(text=text, finish_reason="length", usage=Usage(completion_tokens=1), **fields)


def saying(replies):
    """A worker that gives the replies in turn. An exception among them is raised."""
    left = iter(replies)

    async def reply(task):
        if isinstance(item := next(left), Exception):
            raise item
        return item

    return FunctionWorker(reply)
