"""The `jax-spec` command. JAX is imported only once a command runs, so that help is instant."""

import atexit
import contextlib
import gc
import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    help="Lossless speculative decoding for JAX.",
)

Model = Annotated[str, Option(help="A hub name or a folder.", show_default=False)]
Draft = Annotated[
    str, Option(help="lookup, none, or the hub name or folder of a small model or a head.")
]
Dtype = Annotated[
    str | None, Option(help="bfloat16, float16 or float32. By default, the checkpoint's.")
]
Raw = Annotated[bool, Option("--raw", help="Do not wrap prompts in the chat template.")]
PromptFile = Option(
    exists=True,
    dir_okay=False,
    help="JSONL with `prompt` or `messages` in each line, or text with one prompt per line.",
)


def _engine_option(description: str) -> Any:
    return Option(help=description, rich_help_panel="Engine", show_default=False)


def _sampling(description: str, *names: str) -> Any:
    return Option(
        *names,
        help=description,
        rich_help_panel="Sampling (by default, as the model's generation_config.json says)",
        show_default=False,
    )


def _keep_compiled_code() -> None:
    """Of the small programs that pack weights and train. The Engine keeps its own."""
    import jax

    from jax_spec.engine import saved

    if jax.config.values["jax_compilation_cache_dir"] is None:
        jax.config.update("jax_compilation_cache_dir", str(saved.folder("compiled")))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


@contextlib.contextmanager
def _session() -> Iterator[None]:
    """Start quickly, and report bad input in one line."""
    gc.set_threshold(100_000)  # imports and tracing make objects that mostly stay
    atexit.register(gc.freeze)
    try:
        _keep_compiled_code()
        yield
    except BrokenPipeError:
        raise
    except (ValueError, OSError, RuntimeError) as error:
        print(f"error: {error}", file=sys.stderr)
        raise typer.Exit(1) from None


def _json(flag: str, text: str | None) -> Any:
    try:
        return text and json.loads(text)
    except ValueError as error:
        raise ValueError(f"{flag} must be JSON: {error}") from None


@app.command()
def generate(
    context: typer.Context,
    model: Model,
    prompt: Annotated[str | None, Argument(show_default=False)] = None,
    draft: Draft = "lookup",
    raw: Raw = False,
    prompts: Annotated[Path | None, PromptFile] = None,
    output: Annotated[
        Path | None,
        Option(dir_okay=False, help="JSONL for the results of --prompts. A run resumes in it."),
    ] = None,
    dtype: Dtype = None,
    max_len: Annotated[int | None, _engine_option("Tokens of prompt and output together.")] = None,
    tree_size: Annotated[
        int | None, _engine_option("Pin the number of nodes in a draft tree.")
    ] = None,
    verify: Annotated[
        str | None, _engine_option("walk (the default), rejection, or typical (lossy).")
    ] = None,
    cache_bytes: Annotated[int | None, _engine_option("Cap the KV cache.")] = None,
    max_tokens: Annotated[int, _sampling("Tokens to generate at most; 512 unless given.")] = 512,
    min_tokens: Annotated[
        int | None, _sampling("Nothing stops the output before this many.")
    ] = None,
    n: Annotated[int | None, _sampling("Completions per prompt.", "--n", "-n")] = None,
    seed: Annotated[int | None, _sampling("Makes sampling repeatable.")] = None,
    temperature: Annotated[float | None, _sampling("0 is greedy.")] = None,
    top_k: Annotated[int | None, _sampling("Keep this many tokens.")] = None,
    top_p: Annotated[float | None, _sampling("Keep this much probability.")] = None,
    min_p: Annotated[
        float | None, _sampling("Keep tokens this likely, relative to the best.")
    ] = None,
    top_p_decay: Annotated[float | None, _sampling("Multiplies top-p after each token.")] = None,
    top_p_min: Annotated[float | None, _sampling("Where that decay ends.")] = None,
    top_p_reset_id: Annotated[int | None, _sampling("The token that undoes it.")] = None,
    repetition_penalty: Annotated[
        float | None, _sampling("Above 1, damps tokens already in the text.")
    ] = None,
    presence_penalty: Annotated[
        float | None, _sampling("Subtracted from tokens already in the output.")
    ] = None,
    frequency_penalty: Annotated[float | None, _sampling("The same, for each occurrence.")] = None,
    no_repeat_ngram_size: Annotated[
        int | None, _sampling("No n-gram of this size occurs twice.")
    ] = None,
    logit_bias: Annotated[str | None, _sampling('JSON, such as {"42": -5}.')] = None,
    bad_words: Annotated[list[str] | None, _sampling("Never emit this. Repeatable.")] = None,
    stop: Annotated[list[str] | None, _sampling("End before this text. Repeatable.")] = None,
    stop_token_ids: Annotated[list[int] | None, _sampling("End at this token. Repeatable.")] = None,
    stop_words: Annotated[
        str | None, _sampling("End after any of these lists of token ids, in JSON.")
    ] = None,
    ignore_eos: Annotated[
        bool | None, _sampling("Go on past the model's end tokens.", "--ignore-eos")
    ] = None,
    logprobs: Annotated[int | None, _sampling("Write this many top log-probs to --output.")] = None,
    logprobs_mode: Annotated[str | None, _sampling("raw_logprobs or processed_logprobs.")] = None,
    num_beams: Annotated[int | None, _sampling("Above 1, run a beam search.")] = None,
    length_penalty: Annotated[
        float | None, _sampling("Above 0, beam search favours long outputs.")
    ] = None,
    beam_search_diversity_rate: Annotated[
        float | None, _sampling("A bonus for lower-ranked beams.")
    ] = None,
    early_stopping: Annotated[
        str | None, _sampling("For beam search: true, false or never.")
    ] = None,
    posterior_threshold: Annotated[float | None, _sampling("For --verify typical.")] = None,
    posterior_alpha: Annotated[float | None, _sampling("For --verify typical.")] = None,
) -> None:
    """Answer one prompt on stdout, or a file of prompts into a file."""
    if (prompt is None) == (prompts is None) or (prompts is None) != (output is None):
        raise typer.BadParameter("give a prompt, or else both --prompts and --output")
    with _session():
        from jax_spec.commands import answer, bulk, common

        given = {
            name: value for name, value in context.params.items() if value not in (None, (), [])
        }
        given |= {
            name: _json(f"--{name.replace('_', '-')}", given[name])
            for name in ("logit_bias", "stop_words")
            if name in given
        }
        if early_stopping:
            given["early_stopping"] = {"true": True, "false": False}.get(
                early_stopping.lower(), early_stopping
            )
        job = common.Job.of(given)
        if prompts and output:
            bulk.run(job, prompts, output)
        else:
            answer.run(job, prompt or "")


@app.command()
def bench(
    context: typer.Context,
    model: Model,
    draft: Annotated[
        list[str] | None, Option(help="A small model or a head to time too. Repeatable.")
    ] = None,
    prompts: Annotated[Path | None, PromptFile] = None,
    count: Annotated[int, Option(min=1, help="How many of those prompts to use.")] = 8,
    lookup: Annotated[bool, Option(help="Time lookup, and merge it into each --draft.")] = True,
    raw: Raw = False,
    dtype: Dtype = None,
    tree_size: Annotated[
        int | None, Option(help="Pin the number of nodes in a draft tree.")
    ] = None,
    max_tokens: Annotated[int, Option(help="Tokens per answer, at most.")] = 96,
    temperature: Annotated[float, Option(help="0 is greedy.")] = 0.0,
) -> None:
    """Time plain decoding and each drafter, one request at a time."""
    with _session():
        from jax_spec.commands import bench, common

        job = common.Job.of(
            {name: value for name, value in context.params.items() if value is not None}
        )
        bench.run(job, draft or [], prompts, count, lookup)


@app.command()
def check() -> None:
    """Say which kernels are in use, and compare each with its definition on this device."""
    with _session():
        from jax_spec.commands import check

        check.run()


@app.command()
def train_head(
    context: typer.Context,
    model: Model,
    prompts: Annotated[Path, PromptFile],
    output: Annotated[
        Path, Option(help="A new folder for the head. Repeat the command to resume.")
    ],
    raw: Raw = False,
    dtype: Dtype = None,
    texts: Annotated[
        int | None, Option(help="The model invents prompts, up to this many in all.")
    ] = None,
    max_tokens: Annotated[int | None, Option(help="Tokens per answer, at most.")] = None,
    temperature: Annotated[float | None, Option(help="Of those answers.")] = None,
    draft_vocab_size: Annotated[int | None, Option(help="Tokens that the head can draft.")] = None,
    updates: Annotated[int | None, Option(help="Optimiser steps.")] = None,
    batch: Annotated[int | None, Option(help="Windows of text per update.")] = None,
    length: Annotated[int | None, Option(help="Tokens per window.")] = None,
    steps: Annotated[int | None, Option(help="How deep drafting is imitated.")] = None,
    learning_rate: Annotated[float | None, Option(help="At its peak.")] = None,
    seed: Annotated[int | None, Option(help="Of the answers, the weights and the batches.")] = None,
) -> None:
    """Train an EAGLE-3 head on the model's own answers to a file of prompts."""
    with _session():
        from jax_spec.commands import train

        train.run(
            {name: value for name, value in context.params.items() if value is not None},
            prompts,
            output,
        )
