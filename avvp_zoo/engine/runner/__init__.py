"""The adapters of MMEngine's Runner. Only this package may use MMEngine's private names."""
