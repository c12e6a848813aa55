import comfy.sd1_clip
import nodes
import pytest
import torch
from hosted import PROMPT, bound, plain
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import save_file
from semantic_binding.binding.errors import BindingError
from semantic_binding.binding.host.text.conditioning import KEY
from semantic_binding.binding.host.text.targets import locate_targets
from semantic_binding.binding.host.text.tokens import locate_prompt
from semantic_binding.binding.spec import Span, Spec, find_words
from tiny import WIDTH, tiny_clip

ENCODERS = {
    "SD1.5": ("SD15",),
    "SD2": ("SD20",),
    "SDXL": ("SDXL",),
    "SD3": ("SD3",),
    "SD3 without T5": ("SD3", False),
    "SD3 with T5 alone": ("SD3", True, False),
}
NAMES = ("clip_l", "clip_g", "clip_h", "t5xxl")


@pytest.fixture(scope="module", params=ENCODERS)
def clip(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("embeddings")
    save_file({"vectors": torch.ones(3, WIDTH)}, folder / "red_style.safetensors")
    save_file({"vectors": torch.ones(2, 7)}, folder / "other_model.safetensors")
    clip = tiny_clip(*ENCODERS[request.param])
    with pytest.MonkeyPatch.context() as patch:
        for tokenizer in vars(clip.tokenizer).values():
            if isinstance(tokenizer, comfy.sd1_clip.SDTokenizer):
                patch.setattr(tokenizer, "embedding_directory", [str(folder)])
        yield clip


@torch.inference_mode()
def spelt_at(clip, prompt, positions):
    """Per encoder, the text at some positions, recovered from the vectors that it is really fed."""
    tokens, texts = clip.tokenize(prompt), []
    loaded = [name for name in NAMES if getattr(clip.cond_stage_model, name, None) is not None]
    clip_length = 77 * len(tokens[loaded[0][-1]]) if loaded[0] != "t5xxl" else 0
    for name in loaded:
        encoder, chunks = getattr(clip.cond_stage_model, name), tokens[name.removeprefix("clip_")]
        fed = encoder.process_tokens([[t for t, _ in chunk] for chunk in chunks], "cpu")[0].flatten(
            0, 1
        )
        ids = [t for chunk in chunks for t, _ in chunk if isinstance(t, int)]
        rows = encoder.transformer.get_input_embeddings().weight[ids]
        offset = clip_length if name == "t5xxl" else 0
        own = [p - offset for p in positions if 0 <= p - offset < len(fed)]
        found = [ids[int((rows == fed[p]).all(1).nonzero()[0])] for p in own]
        text = getattr(clip.tokenizer, name).tokenizer.decode(found).lower()
        texts.append("".join(filter(str.isalnum, text)))  # T5 has pieces such as "(1)"
    return texts


def word_positions(clip, prompt, spans):
    tokens = clip.tokenize(prompt, return_word_ids=True)
    spec = Spec(prompt, frozenset(spans))
    targets, _ = locate_targets(
        locate_prompt(clip, prompt, tokens, plain(clip, prompt)[0][0].shape[1]), spec
    )
    return [word.positions for (word,) in targets.entities]


@pytest.mark.parametrize(
    "marked",
    [
        "a «crimson» «axolotl» on a «Hippopotamus»",
        "a («red» «dress»:1.3) and a ((«yellow»)) «hat», («cat»:1)«1girl» («dog»: 0.5 )",
        r"«saber» \(«fate»\), a \(«red»:«1»\) «hat»",
        "embedding:red_style «red» «hat» embedding:red_style, «style» (embedding:red_style:2) «a»",
        "embedding:missing «miss» embedding:other_model a «red» «hat»",
        "a «café» «crème» «Über» «façade»",
        "«red» «hair», «red»_«hair»\n«hair» <lora:hair:1> «hair»",
        "猫 🐱 «cat» ő {~} «owl» (style: 猫 «ink»)",
        "an (unclosed «red» «hat»:«1»",
    ],
)
def test_each_word_lies_on_its_own_tokens(clip, marked):
    prompt = marked.replace("«", "").replace("»", "")
    starts = [i - 2 * n for n, i in enumerate(i for i, c in enumerate(marked) if c == "«")]
    spans = [span for span in find_words(prompt) if span.start in starts]
    assert len(spans) == len(starts)
    found = word_positions(clip, prompt, spans)
    for span, positions in zip(spans, found, strict=True):
        assert set(spelt_at(clip, prompt, positions)) == {prompt[slice(*span)].lower()}
    for end in (min, max):  # a repeated word is not taken for its twin
        assert [end(p) for p in found] == sorted({end(p) for p in found})


@settings(max_examples=25)
@given(
    st.lists(
        st.tuples(
            st.sampled_from(
                ["{}", "({})", "({}:1.2)", "\\({}\\)", "{},", "embedding:red_style {}", "{} 猫"]
            ),
            st.sampled_from(
                ["red", "cat", "Crimson", "café", "1", "style", "embedding", "axolotl"]
            ),
            st.sampled_from([" ", "\n", "  "]),
        ),
        min_size=1,
        max_size=45,
    )
)
def test_any_mix_of_syntax(clip, parts):
    prompt, spans = "", []
    for form, word, gap in parts:
        start = len(prompt) + form.index("{")
        prompt += form.format(word) + gap
        if word != "embedding":
            spans.append(Span(start, start + len(word)))
    found = word_positions(clip, prompt, spans)
    assert len({p for positions in found for p in positions}) == sum(map(len, found))
    for span, positions in list(zip(spans, found, strict=True))[-3:]:
        assert set(spelt_at(clip, prompt, positions)) == {prompt[slice(*span)].lower()}


def targets_of(conditioning):
    return conditioning[0][1][KEY][0].targets


def test_an_attribute_ends_one_chunk_and_its_noun_starts_the_next(clip):
    prompt = "cat " * 74 + "red cube"
    targets = targets_of(bound(clip, prompt, "cube: red"))
    red, cube = targets.attributes[0][1][0].positions, targets.entities[0][0].positions
    encoders = clip.cond_stage_model
    has_t5, has_clip = getattr(encoders, "t5xxl", None), getattr(encoders, "clip_g", True)
    t5 = 154 if has_clip else 0
    assert red == (75,) * bool(has_clip) + (t5 + 74,) * bool(has_t5)
    assert cube == (78,) * bool(has_clip) + (t5 + 75, t5 + 76) * bool(has_t5)


def test_t5s_bare_space_belongs_to_its_word():
    (word,) = targets_of(bound(tiny_clip("SD3"), "red crimson", "crimson")).entities[0]
    assert word.positions == (2, 78, 79, 80, 81)


def test_a_word_with_no_token_is_reported():
    (bindings,) = bound(tiny_clip("SD3", True, False), "a red 猫", "猫: red")[0][1][KEY]
    assert not bindings.targets.entities
    assert bindings.notes == ('Skipped "猫": the text encoder has no token for it.',)


@pytest.mark.parametrize("prompt", [PROMPT, "a (red:1.4) cube embedding:red_style " + "cat " * 90])
def test_tensors_equal_clip_text_encode(clip, prompt):
    ((tensor, extra),), ((expected, expected_extra),) = (
        bound(clip, prompt, "cube"),
        plain(clip, prompt),
    )
    assert torch.equal(tensor, expected)
    assert extra.keys() - {KEY} == expected_extra.keys()
    assert torch.equal(extra["pooled_output"], expected_extra["pooled_output"])


def test_annotating_finds_the_text_and_keeps_the_conditioning(clip):
    first = plain(clip, "a forest")
    (joined,) = nodes.ConditioningConcat().concat(first, plain(clip, PROMPT))
    joined[0][1]["strength"] = 0.5
    ((tensor, extra),) = bound(clip, conditioning=joined)
    assert tensor is joined[0][0]
    assert extra["strength"] == 0.5
    assert KEY not in joined[0][1]
    assert [(b.offset, b.targets) for b in extra[KEY]] == [
        (first[0][0].shape[1], targets_of(bound(clip)))
    ]


@pytest.mark.parametrize("other", ["a fluffy cube left of a red crimson ball", "a red cube", ""])
def test_annotating_refuses_another_text(clip, other):
    with pytest.raises(BindingError, match="does not hold"):
        bound(clip, conditioning=plain(clip, other))


def test_annotating_refuses_another_clip():
    with pytest.raises(BindingError, match="same CLIP"):
        bound(tiny_clip("SD15"), conditioning=plain(tiny_clip("SDXL"), PROMPT))


@pytest.mark.parametrize(
    "family", ["Flux", "Chroma", "Flux2", "Klein", "ZImage", "QwenImage", "Krea2"]
)
@pytest.mark.parametrize("word", ["user", "image", "crimson", "café", "assistant"])
def test_a_words_positions_are_where_the_encoder_first_feels_it(family, word):
    """Templates hold some of these words too. T5 looks both ways, so there the text is checked."""
    clip, prompt = tiny_clip(family), f"a (red:1.2) 猫 \\(x\\) hat,\n{word} on a mat"
    ((tensor, extra),) = bound(clip, prompt, word)
    (positions,) = (found.positions for found in extra[KEY][0].targets.entities[0])
    assert torch.equal(tensor, plain(clip, prompt)[0][0])
    key, (tokens,) = [*clip.tokenize(prompt).items()][-1]
    tokenizer = getattr(clip.tokenizer, getattr(clip.tokenizer, "clip", key)).tokenizer
    kept = tokens[len(tokens) - tensor.shape[1] :]
    assert tokenizer.decode([kept[p][0] for p in positions]).strip() == word
    if key != "t5xxl":
        other = plain(clip, prompt.replace(word, "zebra"))[0][0]
        length = min(other.shape[1], tensor.shape[1])
        differs = (other[0, :length] - tensor[0, :length]).abs().amax(1) > 1e-3
        assert int(differs.nonzero()[0]) == positions[0]
