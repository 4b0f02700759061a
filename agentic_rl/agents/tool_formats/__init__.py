"""How each family of models is told of tools, and how it spells a call.

The parsers are our own. vLLM is optional, and its parsers return a malformed call as text.
transformers' need a response template in the model's folder, and differ between its versions.
"""
