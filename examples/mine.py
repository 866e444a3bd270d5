"""Two reward functions and a tool, as TRL takes them. They go with rows.jsonl."""


def multiply(a: int, b: int) -> int:
    """Multiplies two whole numbers.

    Args:
        a: The first number.
        b: The second number.
    """
    return int(a) * int(b)


def correct(completions: list, answer: list, **kwargs) -> list[float]:
    """1 if the last reply ends with the answer."""
    words = [completion[-1]["content"].rstrip(". \n").split() for completion in completions]
    return [float(said[-1:] == [str(label)]) for said, label in zip(words, answer, strict=True)]


def brief(completion_ids: list, **kwargs) -> list[float]:
    """A small cost for each token."""
    return [-len(ids) / 100 for ids in completion_ids]
