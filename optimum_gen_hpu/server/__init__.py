"""The HTTP server. `protocols` has the endpoints, and the other modules are the core that they share.

A request passes `front` (the key and the routes), `exchange` (admission), `intake` (token ids and settings)
and `engine_loop` (the engine's thread). Its protocol's `Reply` writes the answer.
"""
