"""What a host bills for a try whose tokens it never counted for us.

Most hosts send their counts in a reply's last chunk. A try that is cancelled, that breaks, or that
we end at a stop string never gets that chunk, and is billed all the same. Its chunks are no
measure of it: a chunk may hold many tokens, and a hidden thought has no chunks at all. So its
output is estimated from how long it ran, at the speed of the replies that were counted.
"""

from scaffold.core.contracts.partial import PartialGeneration, estimated_prompt
from scaffold.core.contracts.tasks import GenerationTask
from scaffold.workers.remote.reply.reply import Reply


class Bill:
    def __init__(self) -> None:
        self._tokens = self._longest = 0
        self._seconds = 0.0
        self._measure: Reply | None = None

    def reads_on(self, reply: Reply, partial: PartialGeneration) -> bool:
        """Whether to read an overrun reply to its end, since all others may end at a stop too."""
        if partial.is_priced and reply.is_past_stop and not (self._measure or self._tokens):
            self._measure = reply
        return reply is self._measure

    def add(self, task: GenerationTask, reply: Reply, partial: PartialGeneration) -> None:
        """Add a try that has ended, in any way, to what the task is billed."""
        used, seconds = partial.usage, reply.seconds
        if reply.is_counted:
            self._tokens += used.completion_tokens
            self._seconds += seconds
            self._longest = max(self._longest, used.completion_tokens)
        else:
            at_speed = round(seconds * self._tokens / self._seconds) if self._seconds else 0
            # A server that has stalled writes nothing, however long we wait.
            written = min(at_speed, 2 * self._longest, task.max_tokens or at_speed)
            estimates = {
                "prompt_tokens": used.prompt_tokens or estimated_prompt(task),
                "completion_tokens": max(used.completion_tokens, written),
            }
            used = used.model_copy(update=estimates)
        partial.billed += used
