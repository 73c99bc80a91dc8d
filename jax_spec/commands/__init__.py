"""What the commands of `jax-spec` do, once their flags are parsed."""
