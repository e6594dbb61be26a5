"""Which of a classifier's labels is the good one, as far as their names show it."""

import re

# "Yes" and "true" are in neither list, since the question may be "Is it toxic?".
_GOOD = (
    "acceptable|accept|accepted|accurate|appropriate|benign|better|chosen|clean|correct|entailment|"
    "ethical|factual|faithful|good|grammatical|ham|harmless|helpful|honest|ok|pass|passed|polite|"
    r"pos|positive|preferred|relevant|right|safe|sfw|supported|truthful|valid|\+"
)
_BAD = (
    "abusive|bad|biased|contradiction|error|fail|failed|fake|hallucinated|hallucination|harmful|"
    "hate|hateful|hatespeech|injection|jailbreak|malicious|neg|negative|nsfw|offensive|reject|"
    "rejected|rude|spam|toxic|toxicity|worse|wrong|-"
)
_NAME = re.compile(rf"(?P<negated>non|not|no|un|in|im|ir|dis)?(?:(?P<good>{_GOOD})|{_BAD})")


def is_placeholder(name: str) -> bool:
    """Whether transformers made the name up. Step reward models then put the good label second."""
    return re.fullmatch(r"LABEL_\d+", name) is not None


def leaning(name: str) -> int:
    """1 for the name of something good, -1 for that of something bad, and else 0."""
    match = _NAME.fullmatch(re.sub(r"(?<=\w)[-_ ]+(?=\w)", "", name.strip().lower()))
    if match is None:
        return 0
    return 1 if bool(match["good"]) != bool(match["negated"]) else -1
