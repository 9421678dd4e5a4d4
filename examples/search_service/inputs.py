"""What clients may send."""

from typing import Annotated

from model import Variant
from pydantic import BaseModel, BeforeValidator, Field, StringConstraints

MOST_CHARACTERS = 2_000
MOST_TEXTS = 2_000
MOST_BODY_BYTES = 8 << 20

Text = Annotated[
    str, StringConstraints(strip_whitespace=True, min_length=1, max_length=MOST_CHARACTERS)
]
Limit = Annotated[int, Field(ge=1, le=MOST_TEXTS)]


class Texts(BaseModel):
    texts: list[Text] = Field(min_length=1, max_length=MOST_TEXTS, fail_fast=True)


class Candidates(Texts):
    query: Text
    limit: Limit = 5


class Note(BaseModel):
    notebook: Annotated[str, StringConstraints(min_length=16, max_length=200)]  # its only password
    text: Text


class Choice(BaseModel):
    variant: Annotated[Variant, BeforeValidator(lambda typed: str(typed).strip().lower())]
