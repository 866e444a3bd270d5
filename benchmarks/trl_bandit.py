"""Times a single-turn Bandit step against TRL's GRPOTrainer: same model, prompts and lengths.

Needs `pip install trl`. The last line printed is JSON.
"""

import argparse
import json
import random
import sys
import tempfile

from datasets import Dataset
from trl import GRPOTrainer
from trl_baseline import InTurns, trl_settings
from workload import USUAL_MICRO_BATCH, Ours, Work, turn_prompts

BANDIT = Work(task="bandit", group_size=16, turns=1, reply_tokens=8, micro_batch=64)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--baseline_micro_batch", type=int, help="default: the same as ours")
    work, flags = BANDIT.parse(parser)
    ours, model = Ours(work), work.folder
    micro_batch = flags.baseline_micro_batch or work.micro_batch or USUAL_MICRO_BATCH
    episodes = turn_prompts(ours.play()[1])
    if len(episodes) % micro_batch:
        parser.error(f"TRL needs a micro-batch that divides the {len(episodes)} episodes.")
    prompts = [ours.tokenizer.decode(turns[0]) for turns in episodes[:: work.group_size]]

    def our_step() -> dict[str, float]:
        seconds, metrics = ours.step()
        return {"step": seconds, "tokens": metrics["tokens"]}

    def reward(completion_ids: list[list[int]], **_: object) -> list[float]:
        if {len(ids) for ids in completion_ids} != {work.reply_tokens}:
            sys.exit("TRL's replies were not held to their length.")
        return [random.random() for _ in completion_ids]

    with tempfile.TemporaryDirectory() as scratch:
        settings = trl_settings(
            model,
            scratch,
            repeats=flags.repeats,
            episodes=len(episodes),
            micro_batch=micro_batch,
            num_generations=work.group_size,
            max_completion_length=work.reply_tokens,
            generation_kwargs={"min_new_tokens": work.reply_tokens},
            gradient_checkpointing=work.remat != "none",
        )
        data, timer = Dataset.from_dict({"prompt": prompts}), InTurns(our_step)
        trainer = GRPOTrainer(str(model), reward, settings, data, callbacks=[timer])
        trainer.train()
    result = timer.result(trainer) | {"trl_micro_batch": micro_batch}
    print(json.dumps({name: round(value, 2) for name, value in result.items()}))


if __name__ == "__main__":
    main()
