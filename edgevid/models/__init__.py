"""The torch backbones and heads: the one definition of the mathematics."""
