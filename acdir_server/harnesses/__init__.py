"""Model classes for lm-eval and OpenCompass, which generate and score through a running server.

The classes run in the harness's environment, and import only ACDiR's client.
"""
