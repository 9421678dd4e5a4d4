"""Finds the pipeline in a Python file."""

from callq import loading
from callq.pipeline.code.home import BY_PATH
from callq.pipeline.errors import DefinitionError
from callq.pipeline.pipeline import Pipeline


def load(location: str) -> Pipeline:
    """`location` is a file, followed by `:variable` if that defines more than one pipeline."""
    return loading.load(location, Pipeline, "pipelines", BY_PATH, DefinitionError)[1]
