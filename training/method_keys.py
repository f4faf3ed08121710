"""The keys that say which model is trained, and how. A class's docstring heads its table in docs/job-keys.md."""

from typing import Annotated, Literal

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt, model_validator

from ..corpus.settings import Keys, Names, TemplateName, Text


class ModelKeys(Keys):
    """Model"""

    model_name_or_path: Text
    """A Hugging Face folder or hub name, [shards](convert.md), or a checkpoint for its weights alone"""
    adapter_name_or_path: Names = ()
    """[LoRA adapters](fine-tuning.md#adapters). Training continues the last, and merges the others into the model"""
    model_family: str | None = None
    """`baichuan1` or `baichuan2`, [where the config cannot tell](models.md#baichuan)"""
    model_revision: str | None = None
    """For a hub name"""


class MethodKeys(Keys):
    """Method"""

    finetuning_type: Literal["lora", "freeze", "full"] = "lora"
    """[What trains](fine-tuning.md)"""
    train_from_scratch: bool = False
    """Random weights from the config and `seed`, the same in every layout"""
    bf16: bool = False
    """The [precision](models.md#precision). With neither this nor `fp16` it is fp32"""
    fp16: bool = False
    """With dynamic loss scaling"""
    deepspeed: Text | None = None
    """A [DeepSpeed file](migrating.md#deepspeed-files), for its batch, precision and clipping"""


class LoraKeys(Keys):
    """LoRA"""

    lora_rank: PositiveInt = 8
    """The rank of each update"""
    lora_alpha: NonNegativeFloat | None = None
    """The update is scaled by this over the rank. Left out: twice the rank"""
    use_rslora: bool = False
    """Scale by `lora_alpha` over the rank's square root"""
    lora_dropout: Annotated[float, Field(ge=0, lt=1)] = 0
    """On the inputs of the adapter. It is off in `dpo` and in evaluation"""
    lora_target: Annotated[Names, Field(min_length=1)] = ("all",)
    """Linear modules by name, such as `q_proj,v_proj`, or `all` but the head"""
    additional_target: Names = ()
    """Modules that train whole and are saved with the adapter, such as `embed_tokens,lm_head`"""
    create_new_adapter: bool = False
    """Merge all of `adapter_name_or_path`, and start a new adapter"""


class FreezeKeys(Keys):
    """Freeze"""

    freeze_trainable_layers: int = 2
    """The last so many layers train or, if it is negative, the first"""
    freeze_trainable_modules: Annotated[Names, Field(min_length=1)] = ("all",)
    """Which parts of those layers, such as `mlp`"""
    freeze_extra_modules: Names = ()
    """Modules outside the layers that train too, such as `embed_tokens,norm,lm_head`"""


class PreferenceKeys(Keys):
    """DPO"""

    pref_loss: Literal["sigmoid", "hinge", "ipo", "orpo", "simpo"] = "sigmoid"
    """The [loss of a pair](fine-tuning.md#dpo)"""
    pref_beta: PositiveFloat = 0.1
    """Its beta"""
    pref_ftx: NonNegativeFloat = 0
    """Adds this multiple of the chosen answer's mean token loss"""
    dpo_label_smoothing: Annotated[float, Field(ge=0, le=0.5)] = 0
    """For `sigmoid`: the share of preferences that are taken to be wrong"""
    simpo_gamma: float = 0.5
    """For `simpo`: the margin"""
    ref_model: Text | None = None
    """Other weights of the same shape as the reference. Left out: the model without the adapter that trains"""
    ref_model_adapters: Names = ()
    """Adapters to merge into `ref_model`"""

    @model_validator(mode="after")
    def _fit_the_loss(self) -> "PreferenceKeys":
        if self.dpo_label_smoothing and self.pref_loss != "sigmoid":
            raise ValueError("`dpo_label_smoothing` applies only to `pref_loss: sigmoid`: remove it")
        if self.ref_model_adapters and not self.ref_model:
            raise ValueError("`ref_model_adapters` needs `ref_model`: set it")
        return self

    @property
    def loss_has_reference(self) -> bool:
        return self.pref_loss not in ("orpo", "simpo")


class ExportSettings(ModelKeys):
    """Export

    [`shardline export`](fine-tuning.md#export) takes these, and the keys of [Model](#model).
    """

    export_dir: Text
    """A new or empty folder"""
    infer_dtype: Literal["auto", "float32", "bfloat16", "float16"] = "auto"
    """`auto` keeps the model's type, but turns float32 into bfloat16"""
    export_size: PositiveFloat = 5
    """The most GB in a file of weights"""
    template: TemplateName | None = None
    """Gives the tokenizer this template's end token. Left out: the last adapter's tokenizer files are taken"""
    default_system: str | None = None
    """The system prompt that the chat template falls back on"""
    cache_dir: str | None = None
    """Where downloads from the hub are kept"""
