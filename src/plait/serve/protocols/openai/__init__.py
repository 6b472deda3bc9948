"""OpenAI's interface: models, embeddings, completions and chat completions."""
