from cluster.tools.quantize.samples import split_prompts
from cluster.tools.verify.prompt import Prompt


def split(texts, max_tokens=100, max_prompts=512):
    prompts = [Prompt("", text) for text in texts]
    return split_prompts(prompts, lambda each: list(map(ord, each.text)), max_tokens, max_prompts)


def test_a_repeated_prompt_is_never_on_both_sides():
    samples = split([f"{chr(65 + number)} text" for number in range(20)] * 5)
    assert (len(samples.calibration), len(samples.held_out)) == (15, 5)
    assert not [each for each in samples.held_out if each.token_ids in samples.calibration]


def test_a_shared_system_prompt_is_not_scored():
    samples = split([f"Be brief. {chr(65 + number)} text" for number in range(12)])
    assert {each.start for each in samples.held_out} == {len("Be brief. ")}


def test_a_large_file_is_sampled_from_end_to_end_and_long_prompts_are_cut():
    texts = [f"{chr(256 + number)} and more text" for number in range(2000)]
    samples = split(texts, max_tokens=5, max_prompts=400)
    assert (len(samples.calibration), len(samples.held_out), samples.cut_prompts) == (400, 128, 528)
    assert {len(ids) for ids in samples.calibration} == {5}
    assert max(ids[0] for ids in samples.calibration) > 2000
    assert samples == split(texts, max_tokens=5, max_prompts=400)
