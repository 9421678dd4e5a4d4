"""Glue for web frameworks: import `callq.web.shiny` or `callq.web.fastapi`."""
