"""vLLM's offline engine, as a script for a Python that has vLLM and need not have scaffold.

Its arguments are a socket's descriptor and the engine's options. It sends its version once it has
loaded, and then answers each line of JSON with another.
"""

import json
import socket
import sys
from typing import Any

import vllm  # type: ignore[import-not-found, unused-ignore]


def main() -> None:
    with socket.socket(fileno=int(sys.argv[1])) as link, link.makefile("rw") as lines:
        link.set_inheritable(False)  # Or a worker that outlives a crash would hold it open.
        llm = vllm.LLM(**json.loads(sys.argv[2]))
        print(json.dumps(vllm.__version__), file=lines, flush=True)
        for line in lines:
            print(json.dumps(_sample(llm, json.loads(line))), file=lines, flush=True)


def _sample(llm: Any, requests: list[dict[str, Any]]) -> list[tuple[list[int], float | None]]:
    """Each sample's tokens, and the seconds to its first."""
    inputs = [{"prompt_token_ids": each["tokens"]} for each in requests]
    sampling = [vllm.SamplingParams(**each["sampling"]) for each in requests]
    return [
        (list(output.token_ids), getattr(result.metrics, "first_token_latency", None))
        for result in llm.generate(inputs, sampling, use_tqdm=False)
        for output in result.outputs
    ]


if __name__ == "__main__":
    main()
