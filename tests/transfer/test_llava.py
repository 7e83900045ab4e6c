"""LLaVA: which tokens are answers, its loss against transformers' own class, and its export."""

import json

import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

import vlp as library
from tests.support import annotated, pretrained, scenes
from tests.support.data import write
from tests.support.one_step import OneStep, build
from tests.support.running import logged, quick, refused, train_words, vlp, weights
from vlp.models.heads.llava import patch_features
from vlp.models.text import language_models
from vlp.text.chat import Chat, Turn

TEMPLATES = {
    "chatml": (
        "{% for m in messages %}{% if loop.first and m.role != 'system' %}<|start|>system\nBe kind."
        "<|end|>\n{% endif %}<|start|>{{ m.role }}\n{{ m.content | trim }}<|end|>\n{% endfor %}"
        "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
    ),
    "llama2": (
        "{% for m in messages %}{% if m.role == 'user' %}{{ bos_token }}[INST] {{ m.content }} "
        "[/INST]{% else %} {{ m.content }} {{ eos_token }}{% endif %}{% endfor %}"
    ),
    "none": None,
}
ENDS = {"chatml": "<|end|>", "llama2": "</s>", "none": "</s>"}
DIALOGUE = [
    Turn("user", "Hue?"),
    Turn("assistant", "red"),
    Turn("user", "red"),
    Turn("assistant", "Yes, quite."),
]


def language_model(folder, template, family="Llama"):
    """With merged tokens, and a start token that its tokenizer adds by itself."""
    inner = Tokenizer(models.BPE())
    inner.pre_tokenizer, inner.decoder = pre_tokenizers.ByteLevel(False), decoders.ByteLevel()
    special, alphabet = ["<s>", "</s>", "<|start|>", "<|end|>"], pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=300, special_tokens=special, initial_alphabet=alphabet)
    inner.train_from_iterator(
        ["red green blue grey Yes, quite. a red Hue? user assistant"], trainer
    )
    inner.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    marks = {"bos_token": "<s>", "eos_token": "</s>", "chat_template": TEMPLATES[template]}
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=inner, **marks)
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "head_dim": 8}
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": 2, "initializer_range": 0.3}
    sizes |= {"final_logit_softcapping": 1.0} if family == "Gemma2" else {}
    config = getattr(transformers, f"{family}Config")(vocab_size=len(tokenizer), **sizes)
    torch.manual_seed(0)
    for part in (tokenizer, transformers.AutoModelForCausalLM.from_config(config)):
        part.save_pretrained(folder)
    return f"hf:{folder}"


@pytest.fixture(scope="module", params=TEMPLATES)
def chat(request, tmp_path_factory):
    name = language_model(tmp_path_factory.mktemp("language"), request.param)
    return Chat(language_models.describe(name).tokenizer), ENDS[request.param]


def answers_in(chat, encoded):
    return chat.inner.decode(
        [token for token, is_answer in zip(*encoded, strict=True) if is_answer]
    )


def test_the_tokens_are_those_of_the_models_own_template(chat):
    chat, end = chat
    messages = [{"role": turn.role, "content": turn.text} for turn in DIALOGUE]
    messages[0]["content"] = "<image>\nHue?"
    text = chat.inner.apply_chat_template(messages, chat_template=chat.template, tokenize=False)
    found = chat.conversation(DIALOGUE)
    assert found.ids == chat.inner(text.removeprefix("<s>"))["input_ids"]
    assert answers_in(chat, found).replace(" ", "") == f"red{end}Yes,quite.{end}"
    assert chat.prompt("Hue?") == found.ids[: found.is_answer.index(True)]
    assert answers_in(chat, chat.caption("a\nred")) == "a red\n"


@given(
    st.lists(
        st.sampled_from(["</s>", "<|end|>", "<image>", "<s>", "é", "a", " a", "\ue0000\ue001"]),
        min_size=1,
    )
)
def test_a_users_text_stays_text(chat, pieces):
    (chat, _), text = chat, "".join(pieces).strip()
    found, plain = (
        chat.conversation([Turn("user", each), Turn("assistant", each)]) for each in (text, "a")
    )
    special = set(chat.inner.added_tokens_decoder)
    assert [i for i in found.ids if i in special] == [i for i in plain.ids if i in special]
    assert answers_in(chat, found).replace("\u200b", "").strip().startswith(text)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("template", "more"), [("chatml", []), ("llama2", ["objective.pad=true"]), ("none", [])]
)
def test_the_loss_and_the_export_are_stock_llavas(
    tower, conversation_shards, tmp_path, template, more
):
    name = language_model(tmp_path / "language", template)
    still = [f"objective.language_model={name}", f"init_from={tower}", "optimizer.lr=1e-30"]
    quick("tiny/llava", conversation_shards, tmp_path / "run", *still, "train.batch_size=24", *more)
    found = vlp(
        "export", tmp_path / "run", "--format", "transformers", "--out", out := tmp_path / "out"
    )
    assert (found["loads_as"], found["left_out"]) == ("LlavaForConditionalGeneration", [])

    model = transformers.LlavaForConditionalGeneration.from_pretrained(out)
    processor, losses = transformers.AutoProcessor.from_pretrained(out), []
    for item in json.loads((conversation_shards.parent / "conversations.json").read_text()):
        image = Image.open(conversation_shards.parent / "images" / item["image"])
        said = [
            {"role": ("user", "assistant")[n % 2], "content": t["value"]}
            for n, t in enumerate(item["conversations"])
        ]

        def inputs(messages, image=image, **options):
            text = processor.apply_chat_template(messages, **options)
            return processor(images=image, text=text, return_tensors="pt")

        whole = inputs(said)
        scores = model(**whole).logits[0, :, :-1].double().log_softmax(1)  # less the image's mark
        for turn in range(1, len(said), 2):
            start = inputs(said[:turn], add_generation_prompt=True).input_ids.shape[1]
            stop = inputs(said[: turn + 1]).input_ids.shape[1] - (template == "chatml")
            losses += [-scores[at - 1, whole.input_ids[0, at]].item() for at in range(start, stop)]
    assert logged(tmp_path / "run")[0]["loss"] == pytest.approx(sum(losses) / len(losses), rel=1e-4)

    asked = inputs(said[:1], add_generation_prompt=True)
    written = model.generate(**asked, max_new_tokens=6)[0, asked.input_ids.shape[1] :]
    expected = processor.decode(written, skip_special_tokens=True).strip()
    assert library.load(tmp_path / "run").answer(image, "Hue?", tokens=6) == expected != ""


def test_a_models_own_capping_of_its_logits_counts(conversation_shards, tmp_path):
    name = language_model(tmp_path, "chatml", "Gemma2")
    step = OneStep(
        train_words("tiny/llava", conversation_shards, "unused", f"objective.language_model={name}")
    )
    network, (ids, places) = step.objective.network, step.batch.targets.values()
    patches = patch_features(network.image, step.batch.views[0])
    labels = torch.full_like(ids, -100).flatten().index_copy(0, places, ids.flatten()[places])
    embedded = network.assistant._embedded(patches, ids)
    expected = network.assistant.language(inputs_embeds=embedded, labels=labels.view_as(ids)).loss
    torch.testing.assert_close(step.losses["answer"], expected)


def test_two_stages_train_their_own_parts(tower, shards, conversation_shards, tmp_path):
    first = ["objective.stage=1", "objective.template=plain", f"init_from={tower}"]
    quick("tiny/llava", shards, tmp_path / "start", *first, "optimizer.lr=1e-30")
    quick("tiny/llava", shards, tmp_path / "1", *first)
    quick("cpu/llava-stage2", conversation_shards, tmp_path / "2", f"init_from={tmp_path / '1'}")

    def moved(before, after):
        before, after = weights(tmp_path / before), weights(tmp_path / after)
        changes = {name: (after[name] - value).abs().max() for name, value in before.items()}
        assert max(changes.values()) < 0.01  # so nothing began anew
        return {name.split(".")[1] for name, change in changes.items() if change > 1e-9}

    assert moved("start", "1") == {"projector"}
    assert moved("1", "2") == {"projector", "language"}
    words = train_words("tiny/llava", conversation_shards, tmp_path / "3", *first)
    assert "objective.template=chat" in refused("train", *words)


def test_cut_and_answerless_conversations_are_counted(tmp_path, capsys):
    annotated.plain_pictures(tmp_path)
    texts = [("Hue?", "red")] * 6 + [("Hue?", "red " * 40), ("Hue? " * 40, "red")]
    items = [{"image": "red.png", "conversations": annotated.turns(*each)} for each in texts]
    vlp(
        "shards",
        "build",
        write(tmp_path / "a.json", json.dumps(items)),
        "--out",
        tmp_path / "shards",
    )
    found = quick(
        "tiny/llava", tmp_path / "shards", tmp_path / "run", "objective.context_length=64"
    )
    assert found["damaged"] == 2
    assert 2 <= found["captions_cut"] <= 4  # a replacement may be the long one
    assert "no answer within the length limit (red.png; raise" in capsys.readouterr().err
    words = train_words("tiny/llava", tmp_path / "shards", tmp_path / "other")
    assert "leaves none for an answer" in refused("train", *words, "objective.context_length=16")
    assert "no answer within" in refused("train", *words, "objective.context_length=24")


@pytest.mark.slow
def test_it_learns_and_vqa_scores_it(transferred, conversation_shards, tmp_path):
    run, source = transferred("llava"), conversation_shards.parent / "conversations.json"
    found = vlp("eval", "vqa", run, source)
    assert (found["metrics"], found["samples"], found["unfinished"]) == ({"exact_match": 1}, 24, 0)
    assert vlp("eval", "vqa", run, conversation_shards, "--max-tokens", 2)["unfinished"] == 24
    vlp("report", run, "--out", tmp_path / "a.html")
    page = (tmp_path / "a.html").read_text()
    assert page.count('<figure class="answer">') == 6
    assert "<td>red.png<td>Hue?<td>red<td>red" in page


@pytest.mark.slow
def test_caption_scores_a_model_that_has_learned_its_captions(tower, tmp_path):
    annotated.plain_pictures(tmp_path)
    write(tmp_path / "images/torn.png", b"no picture")
    rows = [f"{name}.png,a {name} {name[1]} {name[2]}" for name in [*scenes.NAMES, "torn"]]
    source = write(tmp_path / "a.csv", "\n".join(["image,caption", *rows]))
    vlp("shards", "build", source, "--out", tmp_path / "shards")
    more = [
        "objective.template=plain",
        "train.steps=100",
        "train.batch_size=4",
        "optimizer.lr=8e-3",
    ]
    quick("tiny/llava", tmp_path / "shards", tmp_path / "run", f"init_from={tower}", *more)
    found = vlp("eval", "caption", tmp_path / "run", source)
    assert found["metrics"] == pytest.approx({"cider": 10, "right_image": 1})
    assert (found["samples"], found["rejected"]) == (4, 1)
    assert found["loss"]["right_image"] < found["loss"]["another_image"]


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["dinov2", "siglip", "convnet"])
def test_other_towers_export_or_say_why_not(shards, tmp_path, kind):
    towers = {
        "dinov2": lambda: [
            f"init_from={pretrained.transformers_folder('dinov2', tmp_path / 'tower')}"
        ],
        "siglip": lambda: [f"init_from={pretrained.siglip(tmp_path / 'tower')}"],
        "convnet": lambda: ["model.image=timm:resnet10t", "model.image.args={stem_width: 8}"],
    }
    quick("tiny/llava", shards, tmp_path / "run", *towers[kind]())
    words = ["export", tmp_path / "run", "--format", "transformers", "--out", tmp_path / "out"]
    if kind == "convnet":
        assert "needs a ViT" in refused(*words)
    else:
        assert vlp(*words)["least_cosine"]["answer"] > 0.9999


def test_a_model_that_is_not_causal_is_refused(shards, tmp_path):
    name = pretrained.text_encoder(tmp_path / "bert", "bert")
    words = train_words("tiny/llava", shards, tmp_path / "run", f"objective.language_model={name}")
    assert "as a causal model" in refused("train", *words)


def test_the_projector_alone_takes_its_own_rate(conversation_shards, tower):
    keys = f"init_from={tower}", "objective.stage=2", "objective.projector_lr=20"
    objective = build(train_words("tiny/llava", conversation_shards, "unused", *keys))
    rates = {p: objective.rate(name, p).factor for name, p in objective.named_parameters()}
    faster = {p for p, factor in rates.items() if factor == 20}
    assert faster == {*objective.network.assistant.projector.parameters()}
    assert {*rates.values()} == {1, 20}
