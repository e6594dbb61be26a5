"""A scripted server that behaves like Ollama 0.24. A word is a token, and 20 fill the context."""

import json

from tests.remote.fake_server import FakeServer, Status, answer

CONTEXT = 20
SPECIAL = ["<|im_start|>", "<|im_end|>"]
BUILT_IN = {"temperature": 0.8, "top_k": 40, "top_p": 0.9, "repeat_penalty": 1.1}


class FakeOllama(FakeServer):
    """`prompt` and `options` are what the model last ran with, and `says` is its next answer."""

    def __init__(self, *, modelfile=None, continues=False, version="0.24.0"):
        super().__init__(self._reply, owner="library")
        self.pages["/api/version"] = Status(200, {"version": version})
        self.modelfile = {"stop": "<|im_end|>"} | (modelfile or {})
        self.continues = continues
        self.says = [{"content": "o"}, {"content": "k"}]
        self.prompt = self.options = None

    def _reply(self, body):
        route = self.paths[-1]
        if route == "/api/show":
            lines = [f"{name:30} {json.dumps(value)}" for name, value in self.modelfile.items()]
            info = {"tokenizer.ggml.tokens": [*SPECIAL, "a"] if body.get("verbose") else None}
            return Status(200, {"parameters": "\n".join(lines), "model_info": info})
        prompt = body["prompt"] if body.get("raw") else self._render(body["messages"])
        if body.get("_debug_render_only"):
            return Status(200, {"_debug_info": {"rendered_template": prompt}})
        is_native = route.startswith("/api")
        if len(prompt.split()) > CONTEXT:
            if is_native and body.get("truncate") is False:
                return Status(400, {"error": "the input length exceeds the context length"})
            prompt = " ".join(prompt.split()[-CONTEXT:])
        asked = body["options"] if is_native else {"temperature": 1, "top_p": 1}
        self.prompt, self.options = prompt, BUILT_IN | self.modelfile | asked
        if not is_native:
            return answer(*(piece.get("content") for piece in self.says))
        return self._lines(body, len(prompt.split()))

    def _lines(self, body, prompt_tokens):
        said = self.says[: CONTEXT - prompt_tokens] if body.get("shift") is False else self.says
        lines = [
            ({"response": piece["content"]} if body.get("raw") else {"message": piece})
            | {"done": False}
            for piece in said
        ]
        for line, piece in zip(lines, said if body.get("logprobs") else (), strict=False):
            line["logprobs"] = [{"token": piece["content"], "logprob": -0.5}]
        reason = "stop" if said == self.says else "length"
        counts = {"prompt_eval_count": prompt_tokens, "eval_count": len(said)}
        lines.append({"done": True, "done_reason": reason, **counts})
        data = "".join(f"{json.dumps(line)}\n" for line in lines).encode()
        return [data[start : start + 50] for start in range(0, len(data), 50)]

    def _render(self, chat):
        text = "".join(f"<|im_start|>{m['role']}\n{m['content']}<|im_end|>\n" for m in chat)
        if self.continues and chat[-1]["role"] == "assistant":
            return text.removesuffix("<|im_end|>\n")
        return f"{text}<|im_start|>assistant\n"
