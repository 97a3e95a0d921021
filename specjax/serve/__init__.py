"""The OpenAI-compatible server.

A body is checked (`protocol`) and made a job of the scheduler's requests (`jobs`). One thread
steps the scheduler (`engine`), and the event loop turns its tokens into text (`choices`, `markup`)
and documents (`replies`), which it sends (`delivery`).
"""
