"""Model families, their shared layers and backbones, and checkpoints."""
