"""LLaMA-Factory's chat templates, as data."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Template:
    efficient_eos: bool = False


TEMPLATES = {
    **dict.fromkeys(["default", "empty", "vanilla", "alpaca", "llama2", "llama2_zh", "llama3"], Template()),
    **dict.fromkeys(["qwen", "qwen3", "qwen3_nothink"], Template()),
    **dict.fromkeys(["baichuan", "baichuan2"], Template(efficient_eos=True)),
}


def template_named(name: str) -> Template:
    return TEMPLATES[name]
