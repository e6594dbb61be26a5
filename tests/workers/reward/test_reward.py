import gc
import threading
import weakref

import pytest
import torch
from transformers import (
    AutoModelForSequenceClassification,
    AutoModelForTokenClassification,
    AutoTokenizer,
)

from scaffold import (
    ConfigError,
    GenerationTask,
    ParallelProcess,
    RewardTask,
    ScaffoldingLlm,
)
from scaffold.workers import LocalRewardWorker
from tests.models import byte_tokenizer, tiny_model

SENTIMENT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
PROMPT = "How was the film?"
RESPONSES = ["Good.", "The film was dull, slow and far too long. " * 3, "It was fine, I suppose."]
STEPS = ["1 + 1 = 2", "I quote <|step|> here", "So 2."]


def tasks(responses=RESPONSES):
    return [RewardTask(prompt=PROMPT, response=response) for response in responses]


def score(worker, batch):
    def together(prompt):
        return (yield ParallelProcess(batch, return_exceptions=True))

    with ScaffoldingLlm(together, {"reward": worker}) as llm:
        return llm.generate("").output


def headed(auto_class, **config):
    return auto_class.from_config(tiny_model(**config).config).eval()


def tiny_worker(model=None, **options):
    model = model or headed(AutoModelForSequenceClassification, num_labels=1)
    return LocalRewardWorker(model, tokenizer=byte_tokenizer(), **options)


def logits(model, ids):
    with torch.no_grad():
        return model(torch.tensor([ids])).logits[0]


@pytest.mark.parametrize(
    ("name", "read"),
    [(SENTIMENT, lambda row: row.softmax(-1)[1]), (RERANKER, lambda row: row[0])],
    ids=["two labels", "one logit"],
)
def test_a_real_classifier_scores_as_in_transformers(name, read):
    model = AutoModelForSequenceClassification.from_pretrained(name, dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(name)
    inputs = [tokenizer(PROMPT, response, return_tensors="pt") for response in RESPONSES]
    expected = pytest.approx([read(model(**each).logits[0]).item() for each in inputs], abs=1e-4)
    with LocalRewardWorker(name, device="cpu", dtype="float32") as worker:
        batched = score(worker, tasks())
        assert [reward.score for reward in batched] == expected
        assert [score(worker, [task])[0].score for task in tasks()] == expected
    assert [r.usage.prompt_tokens for r in batched] == [len(i["input_ids"][0]) for i in inputs]


@pytest.mark.parametrize("pad", [257, 259, None], ids=["pad is eos", "own pad", "no pad"])
def test_a_decoder_reads_the_chat_and_its_last_token_in_one_pass(pad):
    model = headed(AutoModelForSequenceClassification, num_labels=1, pad_token_id=pad)
    chats = [
        [256, *f"user: {PROMPT}".encode(), 257, *f"assistant: {r}".encode(), 257] for r in RESPONSES
    ]
    expected = [logits(model, ids).item() for ids in chats]
    passes = []
    model.register_forward_hook(lambda *_: passes.append(model.training))
    rewards = score(tiny_worker(model.train()), tasks())
    assert [reward.score for reward in rewards] == pytest.approx(expected, abs=1e-4)
    assert passes == [False]
    assert (model.config.pad_token_id, model.training) == (pad, True)


def test_step_scores_are_read_at_each_separator(tmp_path):
    model = headed(AutoModelForTokenClassification, num_labels=2)
    model.save_pretrained(tmp_path)
    byte_tokenizer().save_pretrained(tmp_path)
    steps = [token for step in STEPS for token in (*step.encode(), 259)]  # One quotes the mark.
    ids = [256, *f"user: {PROMPT}".encode(), 257, *b"assistant: ", *steps, 257]
    expected = logits(model, ids).softmax(-1)[torch.tensor(ids) == 259, 1].tolist()

    worker = LocalRewardWorker(tmp_path, device="cpu", dtype="float32", step_separator="<|step|>")
    given = RewardTask(prompt=PROMPT, response="unused", steps=STEPS)
    whole, split, short = score(worker, [given, *tasks(["\n\n".join(STEPS), STEPS[0]])])
    assert whole.step_scores == split.step_scores == pytest.approx(expected, abs=1e-5)
    assert whole.score == whole.step_scores[-1]
    assert short.step_scores == pytest.approx(expected[:1], abs=1e-5)


def test_a_language_model_gives_its_verdict_at_the_separator():
    model = tiny_model()
    options = {"step_separator": " @\n", "verdict_tokens": ("+", "-")}
    worker = tiny_worker(model, template="{prompt} {response}", **options)
    ids = [256, *f"{PROMPT} a @\nb @\n".encode()]
    verdicts = logits(model, ids)[torch.tensor(ids) == ord("@")][:, [ord("+"), ord("-")]]
    [reward] = score(worker, tasks(["a\n\nb"]))
    assert reward.step_scores == pytest.approx(verdicts.softmax(-1)[:, 0].tolist(), abs=1e-5)


def test_no_cache_is_kept_and_only_the_steps_get_logits():
    model, outputs = tiny_model(), []
    model.register_forward_hook(lambda _, __, output: outputs.append(output))
    worker = tiny_worker(model, step_separator="@", verdict_tokens=("+", "-"))
    batch = tasks(["a\n\nb", "a\n\nlonger\n\nc"])
    together = score(worker, batch)
    [output] = outputs
    assert output.past_key_values is None
    assert output.logits.shape[:2] == (2, 4)
    for task, reward in zip(batch, together, strict=True):
        assert reward.step_scores == pytest.approx(score(worker, [task])[0].step_scores, abs=1e-5)


def test_a_classifier_keeps_no_cache():
    model, outputs = headed(AutoModelForSequenceClassification, num_labels=1), []
    model.register_forward_hook(lambda _, __, output: outputs.append(output))
    score(tiny_worker(model), tasks())
    assert [output.past_key_values for output in outputs] == [None]


def test_a_long_text_or_a_wrong_task_fails_alone():
    wrong = GenerationTask(prompt="x", worker_tag="reward")
    long, fine, other = score(tiny_worker(), [*tasks(["x" * 600, "x"]), wrong])
    assert isinstance(long, ConfigError)
    assert "637 tokens" in str(long)
    assert "512" in str(long)
    assert fine.usage.prompt_tokens == 38
    assert "RewardTask only" in str(other)


@pytest.mark.parametrize(("side", "kept"), [("left", "6789"), ("right", "0123")])
def test_a_cut_that_was_asked_for(side, kept):
    model = headed(AutoModelForSequenceClassification, num_labels=1)
    worker = tiny_worker(model, template="{response}", max_length=5, truncate=side)
    [reward] = score(worker, tasks(["0123456789"]))
    assert reward.score == pytest.approx(logits(model, [256, *kept.encode()]).item(), abs=1e-5)


def test_cancelled_tasks_never_reach_the_model():
    model = headed(AutoModelForSequenceClassification, num_labels=1)
    entered, release, passes = threading.Event(), threading.Event(), []

    def hold(*_):
        passes.append(1)
        entered.set()
        release.wait(60)

    def many(prompt):
        return (yield tasks(["x"] * int(prompt)))

    model.register_forward_pre_hook(hold)
    with ScaffoldingLlm(many, {"reward": tiny_worker(model, max_batch_size=2)}) as llm:
        handle = llm.generate_async("20")
        assert entered.wait(60)
        handle.cancel()
        with pytest.raises(Exception, match="cancelled"):
            handle.result()
        release.set()
        llm.generate("1")
    assert len(passes) == 2


def test_a_model_in_training_keeps_its_frozen_parts():
    model = headed(AutoModelForSequenceClassification, num_labels=1).train()
    model.model.eval()
    score(tiny_worker(model), tasks())
    assert (model.training, model.score.training, model.model.training) == (True, True, False)


def test_shutdown_frees_the_model():
    model = headed(AutoModelForSequenceClassification, num_labels=1)
    weight = weakref.ref(model.score.weight)
    with tiny_worker(model) as worker:
        score(worker, tasks())
    del model
    gc.collect()
    assert weight() is None


@pytest.mark.parametrize("error", [torch.OutOfMemoryError(), RuntimeError("can't allocate memory")])
def test_a_batch_that_runs_out_of_memory_is_halved(error):
    model = headed(AutoModelForSequenceClassification, num_labels=1)
    worker = tiny_worker(model)
    expected = score(worker, tasks())

    def small_device(module, args, kwargs):
        if kwargs["input_ids"].numel() > 70:
            raise error

    model.register_forward_pre_hook(small_device, with_kwargs=True)
    first, long, last = score(worker, tasks())
    assert [first.score, last.score] == pytest.approx([r.score for r in expected[::2]], abs=1e-4)
    assert "Out of memory" in str(long)


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize(
    "names",
    [
        ("non-toxic", "toxic"),
        ("neutral", "toxic"),
        ("POSITIVE", "NEGATIVE"),
        ("safe", "unsafe"),
        ("correct", "incorrect"),
        ("NOT_HATE", "hate"),
    ],
    ids="/".join,
)
def test_the_names_of_two_labels_show_the_good_one(names, order):
    model = headed(AutoModelForSequenceClassification, id2label=dict(enumerate(names[::order])))
    default, named = tiny_worker(model), tiny_worker(model, label=names[0])
    assert score(default, tasks()) == score(named, tasks())
    assert default.fingerprint == named.fingerprint


@pytest.mark.parametrize("names", [("cat", "dog"), ("no", "yes"), ("toxic", "spam")], ids="/".join)
def test_names_that_do_not_show_it_are_asked_about(names):
    model = headed(AutoModelForSequenceClassification, id2label=dict(enumerate(names)))
    with pytest.raises(ConfigError, match="Pass label="):
        tiny_worker(model)


@pytest.mark.parametrize(
    ("labels", "separator", "scale"),
    [(1, None, "logit"), (2, None, "probability"), (1, "<|step|>", "probability")],
)
def test_a_reward_states_its_scale(labels, separator, scale):
    head = AutoModelForTokenClassification if separator else AutoModelForSequenceClassification
    worker = tiny_worker(headed(head, num_labels=labels), step_separator=separator)
    assert score(worker, tasks())[0].scale == worker._reward_scale == scale


def test_labels_and_the_fingerprint():
    model = headed(AutoModelForSequenceClassification, id2label=dict(enumerate("abc")))
    with pytest.raises(ConfigError, match="one of 'a', 'b', 'c'"):
        tiny_worker(model)
    workers = [tiny_worker(model, label=label) for label in ("a", 1, "c", 2)]
    assert sum(score(w, tasks())[0].score for w in workers[:3]) == pytest.approx(1)
    assert len({worker.fingerprint for worker in workers}) == 3


def test_a_checkpoint_without_a_trained_head_is_refused(tiny_folder):
    with pytest.raises(ConfigError, match=r"no reward model.*score\.weight"):
        LocalRewardWorker(tiny_folder)


def test_a_model_of_the_other_kind_is_named():
    [error] = score(tiny_worker(tiny_model()), tasks(["x"]))
    assert "needs step_separator" in str(error)


@pytest.mark.parametrize(
    "options",
    [
        {"truncate": True},
        {"template": "{prompt}"},
        {"template": "{response} {other}"},
        {"step_separator": ""},
        {"verdict_tokens": ("+", "-")},
        {"max_length": 0},
    ],
    ids=str,
)
def test_bad_options_fail_before_anything_loads(options):
    with pytest.raises(ConfigError, match=next(iter(options))):
        LocalRewardWorker("./no-such-folder", **options)


def rate_on(journal, worker):
    def rate(prompt):
        return (yield tasks()[0])

    with ScaffoldingLlm(rate, {"reward": worker}, journal=journal) as llm:
        return llm.generate("").trace.children[0]


def test_a_journal_does_not_replay_a_reward_model_that_was_trained(tmp_path):
    model = headed(AutoModelForSequenceClassification, num_labels=1)
    worker, journal = tiny_worker(model), tmp_path / "j"
    before = rate_on(journal, worker).result.score
    assert rate_on(journal, worker).replayed
    with torch.no_grad():
        model.score.weight.neg_()
    assert rate_on(journal, worker).result.score == pytest.approx(-before)


def test_a_reward_that_was_stored_without_a_scale_replays_with_the_models(tmp_path):
    worker, journal = tiny_worker(), tmp_path / "j"
    rate_on(journal, worker)
    assert ',"scale":"logit"' in journal.read_text()
    journal.write_text(journal.read_text().replace(',"scale":"logit"', ""))
    replayed = rate_on(journal, worker)
    assert (replayed.replayed, replayed.result.scale) == (True, "logit")
