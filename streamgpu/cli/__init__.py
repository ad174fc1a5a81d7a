"""The `streamgpu` command."""
