"""The encoder, actor and critics. They use LayerNorm, which unlike BatchNorm is the same at any batch size."""
