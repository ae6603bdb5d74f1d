"""Plugs the kernels into frameworks. Each subpackage needs the extra of its name."""
