import json
import shutil

import pytest
from support import write_model
from typer.testing import CliRunner

from jax_spec import SamplingParams, cli
from jax_spec.cli import app
from jax_spec.commands import prompt_file

LINES = [
    {"prompt": "Grüße, 世界 [bold]", "id": 7},
    {
        "messages": [{"role": "user", "content": "b"}],
        "n": 2,
        "temperature": 1,
        "logit_bias": {"3": 1},
    },
    {"prompt": [1, 2, 3], "max_tokens": 40, "ignore_eos": True, "top_k": None},
    {"prompt": "d", "max_tokens": 1, "logprobs": 2},
]


@pytest.fixture
def invoke(folder, monkeypatch):
    monkeypatch.setattr(cli, "_keep_compiled_code", lambda: None)  # a setting of the whole process

    def invoke(*words, command="generate", model=folder):
        return CliRunner().invoke(
            app, [command, "--model", str(model), *map(str, words)], catch_exceptions=False
        )

    return invoke


@pytest.fixture
def bulk(invoke, tmp_path):
    def bulk(lines=LINES, *flags):
        (tmp_path / "in.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
        return invoke(
            "--prompts",
            tmp_path / "in.jsonl",
            "--output",
            tmp_path / "out.jsonl",
            "--max-tokens",
            6,
            "--seed",
            1,
            "--draft",
            "none",
            *flags,
        )

    return bulk


def chat(text):
    return [{"role": "user", "content": text}]


def test_text_goes_to_stdout_and_rates_to_stderr(invoke, plain):
    result = invoke("hi", "--max-tokens", 30)
    assert (
        result.stdout_bytes.decode()
        == plain.generate([chat("hi")], SamplingParams(temperature=0, max_tokens=30))[0].text + "\n"
    )
    assert "tokens/s" in result.stderr
    assert "tokens per step" in result.stderr


def test_flags_mirror_the_fields(invoke, plain):
    result = invoke(
        "hi",
        "--raw",
        "--num-beams",
        3,
        "-n",
        2,
        "--max-tokens",
        5,
        "--early-stopping",
        "never",
        "--logit-bias",
        '{"70": 4}',
        "--draft",
        "none",
    )
    expected = plain.generate(
        ["hi"],
        SamplingParams(num_beams=3, n=2, max_tokens=5, early_stopping="never", logit_bias={70: 4}),
    )
    assert result.stdout_bytes.decode() == "\n---\n".join(out.text for out in expected) + "\n"


def test_defaults_follow_the_generation_config(invoke, plain, folder, tmp_path):
    model = shutil.copytree(folder, tmp_path / "model")
    (model / "generation_config.json").write_text(
        json.dumps({"do_sample": True, "temperature": 3, "top_k": 4, "repetition_penalty": 2})
    )
    [expected] = plain.generate(
        [chat("hi")], SamplingParams(temperature=3, top_k=9, repetition_penalty=2, seed=0)
    )
    assert (
        invoke(
            "hi", "--top-k", 9, "--seed", 0, "--max-tokens", 16, "--draft", "none", model=model
        ).stdout_bytes.decode()
        == expected.text + "\n"
    )


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([""], "prompt is empty"),
        (["hi", "--top-p", 2], "top_p must be"),
        (["hi", "--logit-bias", "{"], "--logit-bias must be JSON"),
        (["hi", "--draft", "/no/[red]such"], "/no/[red]such"),
    ],
)
def test_bad_input_is_one_line(invoke, words, message):
    result = invoke(*words)
    assert (result.exit_code, result.stdout) == (1, "")
    assert message in result.stderr.splitlines()[-1]


def test_a_file_is_answered_in_order_with_its_own_settings_and_keys(bulk, tmp_path, plain):
    assert bulk().exit_code == 0
    rows = [json.loads(line) for line in (tmp_path / "out.jsonl").read_bytes().splitlines()]
    assert [
        {key: row[key] for key in line}
        for row, line in zip(rows, [LINES[i] for i in (0, 1, 1, 2, 3)], strict=True)
    ] == [LINES[i] for i in (0, 1, 1, 2, 3)]
    [expected] = plain.generate(
        [[1, 2, 3]], SamplingParams(temperature=0, max_tokens=40, ignore_eos=True)
    )
    assert [rows[3][key] for key in ("text", "token_ids", "token_logprobs", "finish_reason")] == [
        expected.text,
        expected.token_ids,
        expected.logprobs,
        "length",
    ]
    assert rows[1]["token_ids"] != rows[2]["token_ids"]
    assert len(rows[4]["top_logprobs"][0]) == 2


def test_a_run_that_was_killed_at_any_point_resumes(bulk, tmp_path):
    bulk()
    whole = (output := tmp_path / "out.jsonl").read_bytes()
    second = whole.index(b"\n", whole.index(b"\n") + 1)
    for cut in 0, 5, second, second + 1, second + 60, len(whole):
        output.write_bytes(whole[:cut])
        assert bulk().exit_code == 0
        assert output.read_bytes() == whole


def test_results_of_other_weights_are_not_resumed(invoke, tmp_path):
    (tmp_path / "in.txt").write_text("a")
    flags = "--prompts", tmp_path / "in.txt", "--output", tmp_path / "out.jsonl", "--draft", "none"
    results = [invoke(*flags, model=write_model(tmp_path / "latest", seed)) for seed in (0, 0, 1)]
    assert [result.exit_code for result in results] == [0, 0, 1]


def test_an_unrelated_file_is_never_touched(bulk, tmp_path):
    bulk()
    whole = (output := tmp_path / "out.jsonl").read_bytes()
    others = [
        (b"my notes", LINES, []),
        (whole + b"more\n", LINES, []),
        (whole, LINES[:2], []),
        (whole, LINES[::-1], []),
        (whole, LINES, ["--top-k", 2]),
    ]
    for content, lines, flags in others:
        output.write_bytes(content)
        assert "something other than" in bulk(lines, *flags).stderr
        assert output.read_bytes() == content


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ({"promt": "a"}, "`prompt` or a `messages`"),
        ([1], "one JSON object"),
        ({"prompt": "a", "top_p": 7}, "top_p"),
        ({"prompt": "a" * 200}, "max_len"),
        ({"prompt": "a", "text": "mine"}, "`text`"),
    ],
)
def test_a_bad_line_is_named_before_anything_is_generated(bulk, tmp_path, line, message):
    error = bulk([*LINES, line]).stderr
    assert "in.jsonl, line 5" in error
    assert message in error
    assert not (tmp_path / "out.jsonl").exists()


@pytest.mark.parametrize(
    "content",
    [
        '{"prompt": "é\u2028x"}\n{"prompt": "b"}\n',
        '\ufeff{"prompt": "é\u2028x"}\r\n\r\n  {"prompt": "b"}',
        "é\u2028x\nb\n",
        "\ufeff\r\né\u2028x\r\n \r\nb",
    ],
)
def test_files_as_people_save_them_give_the_same_prompts(tmp_path, content):
    (path := tmp_path / "prompts.txt").write_bytes(content.encode())
    assert [line.prompt for line in prompt_file.read(path)] == ["é\u2028x", "b"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("é".encode("latin-1"), "line 1: it is not UTF-8"),
        ("a".encode("utf-16"), "not UTF-8"),
        (b"\n", "no prompts"),
        (b'{"prompt": "a"}\n\n{"pro', "line 3: not JSON"),
    ],
)
def test_an_unreadable_file_says_why(tmp_path, content, message):
    (path := tmp_path / "prompts.txt").write_bytes(content)
    with pytest.raises(ValueError, match=message):
        list(prompt_file.read(path))


def test_bench_compares_each_drafter_with_plain_decoding(invoke):
    flags = "--max-tokens", 30, "--tree-size", 8, "--draft", "lookup", "--draft", "none"
    table = invoke(*flags, command="bench").stdout
    rows = [row.split() for row in table.splitlines()]
    plain, lookup = (row for row in rows if row[-1:] == ["yes"])
    assert (plain[0], plain[3:5], lookup[0]) == ("none", ["1.00", "1.00"], "lookup")
    assert float(lookup[4]) > 1


def test_train_head_saves_a_head(invoke, tmp_path):
    (tmp_path / "prompts.txt").write_text("one\ntwo\n")
    sizes = "--texts", 3, "--max-tokens", 8, "--updates", 2, "--length", 8, "--steps", 1
    result = invoke(
        "--prompts",
        tmp_path / "prompts.txt",
        "--output",
        tmp_path / "head",
        *sizes,
        command="train-head",
    )
    assert "accepted" in result.stderr
    assert (tmp_path / "head/model.safetensors").exists()
