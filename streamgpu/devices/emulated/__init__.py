"""The software driver: it runs the real PTX on the host, and checks what a GPU would let pass."""
