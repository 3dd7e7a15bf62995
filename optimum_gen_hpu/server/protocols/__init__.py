"""One module for each protocol, with its body, its reply and its routes.

To add an endpoint that generates, subclass `Conversation` or `TextBody` and `Reply`, hand both classes to
`exchange.complete` in a route, and list the module's router here.
"""

from . import chat_completions, completions, messages, responses, tokenize

ROUTERS = (chat_completions.router, completions.router, messages.router, responses.router, tokenize.router)
