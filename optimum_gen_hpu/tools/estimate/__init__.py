"""`optimum-gen-hpu estimate`: runs a load without weights, and prices its counted work for a card."""
