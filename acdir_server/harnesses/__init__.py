"""Model classes for lm-eval and OpenCompass, which generate and score through a running server.

They run in the harness's environment, and need nothing of ours but the client.
"""
