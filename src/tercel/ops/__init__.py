"""Tensor operators with static shapes. They do not depend on any model."""
