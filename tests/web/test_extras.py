import pytest
from support import run_script


@pytest.mark.parametrize("framework", ["fastapi", "shiny"])
def test_a_missing_framework_names_its_extra(tmp_path, framework):
    source = f"""
        import sys
        sys.modules["fastapi"] = sys.modules["shiny"] = None
        import callq.web
        try:
            import callq.web.{framework}
        except callq.MissingExtra as error:
            print(error)
    """
    assert f'pip install ".[{framework}]"' in run_script(tmp_path, source).stdout
