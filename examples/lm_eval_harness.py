"""Score a model with lm-evaluation-harness, in float32 and with its layers swapped for emulated ones.

    python examples/lm_eval_harness.py [MODEL] [--scheme NAME ...] [--soc CHIP] [--task NAME]

It needs the `study` extra, and `pip install lm_eval accelerate`.
"""

import argparse
from typing import Any

import datasets
import lm_eval
import torch
from lm_eval.models.huggingface import HFLM
from lm_eval.tasks import TaskManager
from transformers import AutoModelForCausalLM, AutoTokenizer

from quantemu.study import swap_layers

# Isaac Newton, Opticks, 1730.
SENTENCES = [
    "My Design in this Book is not to explain the Properties of Light",
    "By the Rays of Light I understand its least Parts",
    "Lights which differ in Colour, differ also in Degrees of Refrangibility",
    "The Angles of Reflexion and Refraction, lie in one and the same Plane",
    "The Angle of Reflexion is equal to the Angle of Incidence",
    "The Light of the Sun consists of Rays",
    "In a very dark Chamber, at a round Hole, about one third Part of an Inch",
    "I took a black oblong stiff Paper terminated by Parallel Sides",
]
# A local task, so that nothing is downloaded: predict each sentence's last word.
LAST_WORD = {
    "task": "last_word",
    "custom_dataset": lambda **_: {"test": datasets.Dataset.from_dict({"text": SENTENCES})},
    "test_split": "test",
    "output_type": "loglikelihood",
    "doc_to_text": "{{ text.rpartition(' ')[0] }}",
    "doc_to_target": "{{ ' ' + text.rpartition(' ')[2] }}",
    "metric_list": [
        {"metric": "perplexity", "aggregation": "perplexity", "higher_is_better": False},
        {"metric": "acc", "aggregation": "mean", "higher_is_better": True},
    ],
}


def scores(harness_model: HFLM, task: str | None) -> str:
    manager = TaskManager(include_defaults=task is not None)
    evaluation: Any = lm_eval.simple_evaluate(
        harness_model, tasks=[task or dict(LAST_WORD)], task_manager=manager, bootstrap_iters=0
    )
    figures = evaluation["results"][task or LAST_WORD["task"]]
    return "  ".join(
        f"{key.partition(',')[0]} {value:.5g}" for key, value in figures.items() if isinstance(value, float)
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", nargs="?", default="distilbert/distilgpt2", help="a hub name or a folder")
    parser.add_argument("--scheme", nargs="+", default=["w8a8", "mxfp4"], help="schemes or mixed recipes")
    parser.add_argument("--soc", default="Ascend950")
    parser.add_argument("--task", help="one of the harness's own tasks, in place of the local one")
    arguments = parser.parse_args()

    # For a calibrated checkpoint, give the harness quantemu.study.load_checkpoint(folder) instead.
    model = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32)
    harness_model = HFLM(pretrained=model, tokenizer=AutoTokenizer.from_pretrained(arguments.model), batch_size=8)
    print(f"{'float32':12}{scores(harness_model, arguments.task)}")
    for scheme in arguments.scheme:
        with swap_layers(model, scheme, soc=arguments.soc):
            print(f"{scheme:11} {scores(harness_model, arguments.task)}")


if __name__ == "__main__":
    main()
