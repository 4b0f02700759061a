"""Importing this gives MLA the derived weights that it has in vllm-ascend."""

from vllm.model_executor.layers.attention import MLAAttention


def _copy_latent_weights(layer, dtype, as_views=MLAAttention.process_weights_after_loading):
    """The kernels read copies, which are no parameters and stay where the graphs found them."""
    as_views(layer, dtype)
    for name in ("W_UV", "W_UK_T"):
        view = getattr(layer, name)
        setattr(layer, name, vars(layer.impl).setdefault(name, view.clone()).copy_(view))


MLAAttention.process_weights_after_loading = _copy_latent_weights
