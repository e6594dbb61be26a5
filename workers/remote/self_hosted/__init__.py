"""Uses the routes that vLLM, SGLang, llama-server and Ollama have beside OpenAI's."""
