"""What a target's code reaches, and whether this process holds what the files say."""
