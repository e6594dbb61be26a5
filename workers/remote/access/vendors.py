"""The hosted APIs that are known by their address."""

from dataclasses import dataclass

import httpx2


@dataclass(frozen=True)
class Vendor:
    """`variable` holds its key. A host that begins with a dot stands for every name under it."""

    name: str
    variable: str
    hosts: tuple[str, ...]
    server: str | None = None  # Its profile, where the address alone tells it.


VENDORS = (
    Vendor("OpenAI", "OPENAI_API_KEY", ("api.openai.com", ".api.openai.com"), "openai"),
    Vendor("Azure OpenAI", "AZURE_OPENAI_API_KEY", (".openai.azure.com",), "openai"),
    Vendor(
        "Azure",
        "AZURE_OPENAI_API_KEY",
        (".services.ai.azure.com", ".cognitiveservices.azure.com"),
        "azure",
    ),
    Vendor("Anthropic", "ANTHROPIC_API_KEY", ("api.anthropic.com",), "anthropic"),
    Vendor("Cerebras", "CEREBRAS_API_KEY", ("api.cerebras.ai",)),
    Vendor("DeepSeek", "DEEPSEEK_API_KEY", ("api.deepseek.com",), "deepseek"),
    Vendor("Fireworks", "FIREWORKS_API_KEY", ("api.fireworks.ai",)),
    Vendor("Gemini", "GEMINI_API_KEY", ("generativelanguage.googleapis.com",), "gemini"),
    Vendor("Groq", "GROQ_API_KEY", ("api.groq.com",), "groq"),
    Vendor("Hugging Face", "HF_TOKEN", ("router.huggingface.co",)),
    Vendor("Mistral", "MISTRAL_API_KEY", ("api.mistral.ai",), "mistral"),
    Vendor("OpenRouter", "OPENROUTER_API_KEY", ("openrouter.ai",), "openrouter"),
    Vendor("Together", "TOGETHER_API_KEY", ("api.together.xyz", "api.together.ai"), "together"),
    Vendor("xAI", "XAI_API_KEY", ("api.x.ai",)),
)


def vendor_at(url: httpx2.URL) -> Vendor | None:
    """Over plain HTTP anyone on the way could answer, so such an address is no vendor's."""
    for vendor in VENDORS if url.scheme == "https" else ():
        for host in vendor.hosts:
            if url.host.endswith(host) if host.startswith(".") else url.host == host:
                return vendor
    return None
