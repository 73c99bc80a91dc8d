import json
import shutil

import pytest
import tokenizers
from support import BOS, END_OF_TURN, EOS, SMOL, TEMPLATE

from jax_spec import Engine, SamplingParams
from jax_spec.engine import Tokenizer
from jax_spec.engine.text import GrowingText


def grown(tokenizer, text, **options):
    """The text after each token, as a stream would have shown it."""
    growing, shown = GrowingText(tokenizer.decode, [BOS], **options), []
    for token in tokenizer.encode(text, special_tokens=False):
        growing.extend([token])
        end = None if growing.stopped else growing.settle()
        shown.append(growing.text[:end])
        if growing.stopped:
            break
    return shown


def test_a_character_waits_until_it_is_whole(folder):
    assert grown(Tokenizer(folder), "a你🙂") == ["a", "a", "a", "a你", "a你", "a你", "a你", "a你🙂"]


def test_byte_fallback_keeps_every_character_whatever_the_prompt_ends_in():
    vocabulary = {f"<0x{byte:02X}>": byte for byte in range(256)} | {"▁hi": 256}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
    steps = tokenizers.decoders
    tokenizer.decoder = steps.Sequence(
        [steps.Replace("▁", " "), steps.ByteFallback(), steps.Fuse(), steps.Strip(" ", 1)]
    )
    for prompt in "😀😀", "你好\n", "a\ufffd", "a":
        growing = GrowingText(tokenizer.decode, list(prompt.encode()))
        for token in *"世".encode(), 256, *[999] * 50, 256:
            growing.extend([token])
            growing.settle()
        growing.finish()
        assert growing.text == "世 hi hi"


def test_what_may_become_a_stop_string_is_held_back(folder):
    assert grown(Tokenizer(folder), "xababcd", stop=["abc", "d"]) == [
        "x",
        "x",
        "x",
        "xab",
        "xab",
        "xab",
    ]


def test_stop_strings_wait_for_min_tokens(folder):
    assert grown(Tokenizer(folder), "a.b.c", stop=["."], min_tokens=2)[-1] == "a.b"


def test_any_tokens_give_the_tokenizers_own_text(lookup):
    for out in lookup.generate(
        [[1]], SamplingParams(n=8, seed=0, temperature=50, max_tokens=150, ignore_eos=True)
    ):
        assert out.text == lookup.tokenizer.decode(out.token_ids)


def test_padded_ids_are_accepted_back(lookup):
    [out] = lookup.generate([[1]], SamplingParams(logit_bias={263: 99}, max_tokens=2))
    assert (out.token_ids, out.text) == ([263, 263], "")
    assert len(lookup.generate([out.token_ids], SamplingParams(ignore_eos=True))[0].token_ids) == 16


@pytest.mark.parametrize("end", [EOS, END_OF_TURN])
def test_every_listed_end_id_ends_the_answer(lookup, end):
    [out] = lookup.generate(["a"], SamplingParams(logit_bias={end: 99}, min_tokens=3))
    assert (len(out.token_ids), out.token_ids[-1], out.finish_reason) == (4, end, "stop")


def test_a_prompt_starts_with_exactly_one_bos(lookup):
    for prompt in "hi", [{"role": "user", "content": "hi"}]:
        assert [i for i, token in enumerate(lookup.encode(prompt)) if token == BOS] == [0]


def test_a_users_text_is_not_a_template(folder):
    assert "{{ 1 + 1 }}" in Tokenizer(folder).render([{"role": "user", "content": "{{ 1 + 1 }}"}])


@pytest.mark.parametrize(
    "template",
    ["{{ ''.__class__.__mro__[1].__subclasses__() }}", "{% include 'config.json' %}", "{% if"],
)
def test_a_template_can_run_no_code_and_read_no_file(folder, tmp_path, template):
    copy = shutil.copytree(folder, tmp_path / "model")
    (copy / "chat_template.jinja").write_text(template)
    with pytest.raises(ValueError, match="chat template failed"):
        Tokenizer(copy).render([{"role": "user", "content": "hi"}])


def test_the_default_of_several_templates_is_used(folder, tmp_path):
    copy = shutil.copytree(folder, tmp_path / "model")
    templates = [{"name": "tool_use", "template": "no"}, {"name": "default", "template": TEMPLATE}]
    (copy / "tokenizer_config.json").write_text(
        json.dumps({"bos_token": {"content": "<s>"}, "chat_template": templates})
    )
    assert Tokenizer(copy).render([{"role": "user", "content": "hi"}]) == "<s>user: hi<turn>"


def test_a_real_model_answers_and_speculation_changes_nothing():
    chat = [
        {
            "role": "user",
            "content": "What is the capital of France? Answer, then repeat your answer.",
        }
    ]
    params = [SamplingParams(temperature=0, max_tokens=40), SamplingParams(seed=1, max_tokens=40)]
    plain, speculative = (
        Engine.from_pretrained(SMOL, draft=draft, slots=2).generate([chat] * 2, params)
        for draft in (None, "lookup")
    )
    assert "Paris" in plain[0].text
    assert [(out.token_ids, out.logprobs) for out in speculative] == [
        (out.token_ids, out.logprobs) for out in plain
    ]
    assert speculative[0].steps < plain[0].steps
