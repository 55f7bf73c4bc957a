"""Continue prompts, or answer them, with a model that convert.py or train.py saved."""

import argparse
import sys
from collections.abc import Sequence

import command_line
from command_line import InputError, at_least
from jax_msa import models


def parse_arguments(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("model", help="the --output folder of convert.py, the model/ of train.py, or a hub name")
    add("prompts", nargs="+", metavar="prompt")
    add("--tokens", type=at_least(1), default=64, help="to generate at most (default: %(default)s)")
    add("--chat", action="store_true", help="put each prompt in the model's chat template")
    add("--temperature", type=float, default=0.0, help="default: 0, for the likeliest token")
    add("--top-k", type=at_least(1), help="draw from this many of the likeliest tokens")
    add("--top-p", type=float, default=1.0, help="draw from the likeliest with this probability")
    add("--seed", type=command_line.seed, default=0, help="for the draws")
    command_line.add_layer_options(parser)
    return parser.parse_args(argv)


def main(argv: Sequence[str] | None = None) -> None:
    arguments = parse_arguments(argv)
    model = models.from_pretrained(arguments.model, **command_line.layer_options(arguments))
    tokenizer = command_line.tokenizer_of(model)
    if model.default_mode() != "sparse":
        print("The model is not converted, so its attention is dense.", file=sys.stderr)
    try:
        if arguments.chat:
            chats = [[{"role": "user", "content": text}] for text in arguments.prompts]
            prompts = [tokenizer.encode_chat(chat) for chat in chats]
        else:
            prompts = [tokenizer.encode(text) for text in arguments.prompts]
        sampling = {
            name: vars(arguments)[name] for name in ("temperature", "top_k", "top_p", "seed")
        }
        generated = models.generate(model, prompts, arguments.tokens, **sampling)
    except (ValueError, FloatingPointError) as error:
        raise InputError(str(error)) from error
    for prompt, tokens in zip(prompts, generated, strict=True):
        print(tokenizer.decode(tokens if arguments.chat else [*prompt, *tokens]), end="\n\n")


if __name__ == "__main__":
    command_line.run(main)
