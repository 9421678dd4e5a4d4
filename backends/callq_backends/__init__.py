"""The backends that ship with callq. Each registers through an entry point, as any other would."""
