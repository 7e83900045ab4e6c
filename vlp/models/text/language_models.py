"""Causal language models of transformers: a published one, or a tiny one that needs no download."""

from typing import Any, NamedTuple

from torch import Tensor

from vlp.errors import InputError, first_line
from vlp.models import hf_configs
from vlp.text.chat import IMAGE
from vlp.text.tokenizers import TokenizerSpec, from_transformers
from vlp.utils import console
from vlp.utils.quiet import quiet_transformers

TINY = "tiny"


class LanguageModel(NamedTuple):
    """A causal language model's config, tokenizer and weights."""

    args: dict[str, Any]
    tokenizer: TokenizerSpec
    weights: dict[str, Tensor]


@quiet_transformers()
def describe(name: str) -> LanguageModel:
    """Load the language model `hf:NAME`, or build `tiny`, two random blocks that read bytes."""
    import transformers

    net, tokenizer = _tiny(transformers) if name == TINY else _published(transformers, name)
    if not getattr(tokenizer, "is_fast", False):
        raise InputError(f"The tokenizer of {name} cannot say where its tokens lie. Use another.")
    if not tokenizer.chat_template and name != TINY:
        console.note(f"{name} has no chat template, so turns are written as USER: and ASSISTANT:.")
    tokenizer.add_tokens([IMAGE], special_tokens=True)
    spec = from_transformers.stored(tokenizer, name)
    return LanguageModel(hf_configs.stored(net.config), spec, net.float().state_dict())


def _published(transformers: Any, name: str) -> tuple[Any, Any]:
    try:
        config = hf_configs.published_config(name[3:])
        # BERT has a causal class too, which looks ahead unless it is told that it is a decoder.
        is_masked = type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING
        if is_masked or type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
            raise ValueError(f"it is a {config.model_type} model")
        loader = transformers.AutoModelForCausalLM
        net, report = loader.from_pretrained(
            name[3:], output_loading_info=True, trust_remote_code=False
        )
    except Exception as error:  # Hubs and their HTTP clients raise many kinds of error.
        raise InputError(f"Cannot load {name} as a causal model: {first_line(error)}.") from error
    if report["missing_keys"]:
        raise InputError(f"{name} has no weights for {min(report['missing_keys'])}.")
    return net, from_transformers.load(name[3:], name)


def _tiny(transformers: Any) -> tuple[Any, Any]:
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers

    alphabet = ["</s>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    inner = Tokenizer(models.BPE({token: index for index, token in enumerate(alphabet)}, []))
    inner.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    inner.decoder = decoders.ByteLevel()
    config = transformers.LlamaConfig(
        vocab_size=len(alphabet),
        hidden_size=32,
        intermediate_size=64,
        num_hidden_layers=2,
        num_attention_heads=2,
        bos_token_id=None,
        eos_token_id=0,
        tie_word_embeddings=True,
    )
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=inner, eos_token="</s>")
    return transformers.LlamaForCausalLM(config), tokenizer


@quiet_transformers()
def empty(args: dict[str, Any]) -> Any:
    """Build a language model with uninitialised weights, since drawing billions takes minutes."""
    import transformers
    from transformers.initialization import no_init_weights

    with no_init_weights():
        net = transformers.AutoModelForCausalLM.from_config(
            hf_configs.rebuild_config(args), trust_remote_code=False
        )
    net.tie_weights()
    return net.float()
