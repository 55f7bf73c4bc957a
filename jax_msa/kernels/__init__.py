"""CuTeDSL sources of the kernels; see docs/design.md. All but `abi` need CuTeDSL."""
