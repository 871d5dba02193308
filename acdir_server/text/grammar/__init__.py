"""Grammars for structured output, through llguidance.

llguidance cannot be interrupted, does much of its work lazily at later tokens, and can overflow the stack. So it never
runs in the server's or the engine's process. Each request's grammar has a child process with limits of time and memory.

In the caller's process, `compiler` makes grammars, `cursor` follows a reply through one, and `process` starts and calls
the children. In the children, `host` enforces the limits, `matching` calls llguidance, `reply_rules` adds thoughts and
tool calls, `call_ending` completes a cut call, and `json_schema`, `numbers` and `validation` adapt schemas and check
replies.
"""
