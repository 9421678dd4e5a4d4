"""The Redis store. Each operation is one run of the script made of the Lua files here."""
