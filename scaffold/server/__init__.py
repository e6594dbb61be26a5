"""Any method behind an OpenAI-compatible endpoint. Start at app.py, which has the routes.

bodies.py checks a request, service.py admits it, exchange.py runs it, and replies.py answers it.
"""
