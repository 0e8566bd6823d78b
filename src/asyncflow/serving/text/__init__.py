"""The routes for text models: OpenAI's embeddings, and Cohere's reranking."""
