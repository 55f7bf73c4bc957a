"""CuTeDSL sources of the kernels. Imported only to compile; see docs/design.md."""
