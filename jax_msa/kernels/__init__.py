"""CuTeDSL sources of the kernels; see docs/design.md. The host may import `abi` and `tiles`."""
