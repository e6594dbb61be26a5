"""Tiny random checkpoints with the configs and weight names of published reward models.

Each class also scores one response as the model's makers do, with no padding and none of our code.
"""

# ruff: noqa: RUF012

import json

import torch
from safetensors.torch import save_file
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from tests.models import tiny_model

HIDDEN = 64
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>{{ '\\n' }}"
    "{% endfor %}"
)
LLAMA_3 = (
    "{{ bos_token }}{% for m in messages %}<|start_header_id|>{{ m.role }}<|end_header_id|>\n\n"
    "{{ m.content | trim }}<|eot_id|>{% endfor %}"
)
LLAMA_3_MARKS = ["<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>"]


def tokenizer_with(marks, template, *, adds_bos):
    """As in the real ones, a full stop and a line break make one token, and so does " ки"."""
    backend = Tokenizer(models.BPE())
    signs = pre_tokenizers.Split(Regex(r" ?\p{L}+| ?[^\s\p{L}\p{N}]+\n*|\s+"), "isolated")
    backend.pre_tokenizer = pre_tokenizers.Sequence(
        [signs, pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)]
    )
    backend.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        special_tokens=["<s>", "</s>", *marks],
        show_progress=False,
    )
    backend.train_from_iterator([".\n", " ки", "\n\n"], trainer)
    if adds_bos:
        backend.post_processor = processors.TemplateProcessing("<s> $A", None, [("<s>", 0)])
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="</s>", chat_template=template
    )


class Checkpoint:
    config = {}
    shapes = {}
    marks, template, adds_bos, is_pickle = (), None, True, False

    def __init__(self, folder, without=None):
        ids = {"bos_token_id": 0, "eos_token_id": 1, "pad_token_id": None}
        self.model = tiny_model(self.family, vocab_size=300, **ids)
        self.head = {name: 0.3 * torch.randn(shape) for name, shape in self.shapes.items()}
        weights = self.model.state_dict() | self.head
        if self.head and not self.is_pickle:
            del weights["lm_head.weight"]
        weights.pop(without, None)
        folder.mkdir(parents=True)
        if self.is_pickle:
            torch.save(weights, folder / "pytorch_model.bin")
        else:
            save_file(weights, folder / "model.safetensors")
        config = self.model.config.to_diff_dict() | {"architectures": [self.architecture]}
        (folder / "config.json").write_text(json.dumps(config | self.config))
        tokenizer_with(self.marks, self.template, adds_bos=self.adds_bos).save_pretrained(folder)
        self.folder, self.tokenizer = folder, AutoTokenizer.from_pretrained(folder)

    def ids(self, text):
        return self.tokenizer.encode(text, add_special_tokens=False)

    def chat_ids(self, *turns):
        chat = [{"role": role, "content": content} for role, content in turns]
        return self.ids(self.tokenizer.apply_chat_template(chat, tokenize=False))

    def states(self, ids):
        return self.model.model(torch.tensor([ids])).last_hidden_state[0]

    def linear(self, name, states):
        return states @ self.head[f"{name}.weight"].T + self.head.get(f"{name}.bias", 0)

    def chance_of_plus(self, state):
        [plus], [minus] = self.ids("+"), self.ids("-")
        logits = self.model.lm_head(state)
        return torch.sigmoid(logits[plus] - logits[minus]).item()


class SkyworkV2(Checkpoint):
    name, family = "Skywork/Skywork-Reward-V2-Qwen3-0.6B", "qwen3"
    architecture = "Qwen3ForSequenceClassification"
    config = {"id2label": {0: "LABEL_0"}}
    shapes = {"score.weight": (1, HIDDEN)}
    marks, template, adds_bos = ("<|im_start|>", "<|im_end|>"), CHATML, False

    def scores(self, question, steps):
        ids = self.chat_ids(("user", question), ("assistant", "\n\n".join(steps)))
        return self.linear("score", self.states(ids)[-1]).tolist()


class MathShepherd(Checkpoint):
    name, family = "peiyi9979/math-shepherd-mistral-7b-prm", "mistral"
    architecture = "MistralForCausalLM"

    def scores(self, question, steps):
        ids = self.tokenizer.encode(question + " " + "\n".join(f"{step} ки" for step in steps))
        [tag] = self.ids(" ки")
        return [self.chance_of_plus(state) for state in self.states(ids)[torch.tensor(ids) == tag]]


class RLHFlow(Checkpoint):
    name, family = "RLHFlow/Llama3.1-8B-PRM-Deepseek-Data", "llama"
    architecture = "LlamaForCausalLM"
    marks, template = LLAMA_3_MARKS, LLAMA_3

    def scores(self, question, steps):
        turns, scores = [], []
        for step in [f"{question} {steps[0]}", *steps[1:]]:
            turns += [("user", step), ("assistant", "+")]
            scores.append(self.chance_of_plus(self.states(self.chat_ids(*turns))[-3]))
        return scores


class QwenPRM(Checkpoint):
    name, family = "Qwen/Qwen2.5-Math-PRM-7B", "qwen2"
    architecture = "Qwen2ForProcessRewardModel"
    config = {"auto_map": {"AutoModel": "modeling_qwen2_rm.Qwen2ForProcessRewardModel"}}
    shapes = {
        "score.0.weight": (HIDDEN, HIDDEN),
        "score.0.bias": (HIDDEN,),
        "score.2.weight": (2, HIDDEN),
        "score.2.bias": (2,),
    }
    marks, template, adds_bos = ("<|im_start|>", "<|im_end|>", "<extra_0>"), CHATML, False

    def scores(self, question, steps):
        system = "Please reason step by step, and put your final answer within \\boxed{}."
        answer = "".join(f"{step}<extra_0>" for step in steps)
        ids = self.chat_ids(("system", system), ("user", question), ("assistant", answer))
        states = self.states(ids)[torch.tensor(ids) == self.ids("<extra_0>")[0]]
        logits = self.linear("score.2", self.linear("score.0", states).clamp(min=0))
        return logits.softmax(-1)[:, 1].tolist()


class SkyworkO1(Checkpoint):
    name, family = "Skywork/Skywork-o1-Open-PRM-Qwen-2.5-1.5B", "qwen2"
    architecture = "Qwen2ForPrmModel"
    config = {
        "auto_map": {"AutoModel": "modeling_qwen2_rm.Qwen2ForRewardModel"},
        "tie_word_embeddings": True,
    }
    shapes = {"v_head.summary.weight": (1, HIDDEN), "v_head.summary.bias": (1,)}
    marks, template, adds_bos, is_pickle = ("<|im_start|>", "<|im_end|>"), CHATML, False, True

    def scores(self, question, steps):
        ids, scores = self.ids(f"<s>{question}\n"), []
        for line in steps:
            ids = ids + self.ids(line) + self.ids("\n")
            scores.append(self.linear("v_head.summary", self.states(ids)[-1]).sigmoid().item())
        return scores


class ArmoRM(Checkpoint):
    name, family = "RLHFlow/ArmoRM-Llama3-8B-v0.1", "llama"
    architecture = "LlamaForRewardModelWithGating"
    config = {
        "auto_map": {"AutoModelForSequenceClassification": f"modeling_custom.{architecture}"},
        "id2label": {0: "LABEL_0"},
        "num_objectives": 19,
        "gating_temperature": 7,
        "gating_hidden_dim": 32,
        "gating_n_hidden": 3,
    }
    shapes = {
        "regression_layer.weight": (19, HIDDEN),
        "reward_transform_matrix": (19, 19),
        "gating.layers.0.weight": (32, HIDDEN),
        "gating.layers.0.bias": (32,),
        "gating.layers.1.weight": (32, 32),
        "gating.layers.1.bias": (32,),
        "gating.layers.2.weight": (32, 32),
        "gating.layers.2.bias": (32,),
        "gating.layers.3.weight": (19, 32),
        "gating.layers.3.bias": (19,),
        "gating.logit_scale": (1,),
    }
    marks, template = LLAMA_3_MARKS, LLAMA_3

    def scores(self, question, steps):
        asked = ("user", question)
        states = self.states(self.chat_ids(asked, ("assistant", "\n\n".join(steps))))
        gate = states[len(self.chat_ids(asked)) - 1]
        for layer in range(3):
            gate = self.linear(f"gating.layers.{layer}", gate).clamp(min=0)
        shares = (self.linear("gating.layers.3", gate) / 7).softmax(0)
        rewards = self.linear("regression_layer", states[-1]) @ self.head["reward_transform_matrix"]
        return (shares @ rewards * self.head["gating.logit_scale"]).tolist()
